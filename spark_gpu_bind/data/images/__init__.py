"""Image files as a batch on the model's device.

    where the rows are (staging.py)           | where the context is
                                              |
    file --a whole, plain JPEG? (jpeg.py)--yes--> Pictures --> decoder.py: threads, ahead of the
               '--no--> a core (pillow.py) -------^            model, each with a codec.py

Without a GPU, all files take Pillow's way, and the batch is a plain array.
"""
