"""`llm_udf`: a language model as a shared, async model of single rows.

    udf.py       the driver: checks the arguments, and makes the Question
    question.py  the GPU's resident: a row -> prompts.py -> an engine -> schema.py -> its result
    engines/     one class for each engine, imported only where it starts

Scorers that name one model with the same engine settings share its engine.
"""
