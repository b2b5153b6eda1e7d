"""Extract typed columns from free text with a language model. Its engine is vLLM by default."""

from pyspark.sql import SparkSession

import spark_gpu_bind as sgb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # quick to try; real work needs a larger one
NOTES = [
    "The customer is 34 years old and lives in Lisbon.",
    "This customer lives in Osaka, and is 58 years old.",
    None,
]


def main(spark, engine="vllm", device="cuda", **options):
    notes = spark.createDataFrame([(note,) for note in NOTES], "note string")
    extract = sgb.llm_udf(
        MODEL,
        returns="age int, city string",
        system="Extract the customer's age and city from the note.",
        max_tokens=50,
        engine=engine,
        device=device,
        **options,
    )
    customers = extract.with_column(notes, "customer", "note", error_col="error")
    return customers.select("customer.*", "error").collect()


if __name__ == "__main__":
    with sgb.configure(SparkSession.builder).getOrCreate() as spark:
        print(main(spark))
