"""Classify a folder of images. One process for each GPU decodes them there, and holds the model.

python image_classifier.py FOLDER
"""

import sys

from pyspark.sql import SparkSession

import spark_gpu_bind as sgb

MODEL = "resnet18.a1_in1k"
# As the model's card says.
IMAGES = sgb.Images(
    resize=235,
    crop=224,
    interpolation="bicubic",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
)


def load(device):
    import timm

    network = timm.create_model(MODEL, pretrained=True).to(device).eval()
    name_of = timm.data.ImageNetInfo().index_to_description

    def classify(pixels):
        confidence, best = network(pixels).softmax(1).max(1)
        return {"label": [name_of(index) for index in best.tolist()], "confidence": confidence}

    return classify


def main(spark, folder, device="cuda"):
    returns = "label string, confidence float"
    classify = sgb.predict_udf(load, returns, device=device, prepare=IMAGES, shared=True)
    files = spark.read.format("binaryFile").load(folder)
    scored = classify.with_column(files, "guess", "content", error_col="error")
    return scored.select("path", "guess.*", "error").orderBy("path")


if __name__ == "__main__":
    with sgb.configure(SparkSession.builder).getOrCreate() as spark:
        main(spark, sys.argv[1]).show(truncate=False)
