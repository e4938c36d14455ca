"""This package chooses the options that a run from text leaves out.

The choices are a pure function of the corpus, the hardware, and the options that the user has
set, which are called `given` throughout. Each module imports only those that come before it here:

    facts.py          what is known about the corpus and the hardware
    data.py           the vocabulary, the held-out pairs and the mixture, chosen before tokenizing
    tiers.py          a recipe for each size of corpus
    length.py         how long the run will be
    model.py          the shape and the regularization
    optimization.py   the batch, the optimizer and the schedule
    validation.py     when to validate, by which score, and which checkpoints to keep
    training.py       the order in which those are chosen
    stored.py         which choices a resumed run keeps
"""
