"""This module runs a trial before the first update, to run out of memory early if at all."""

from collections.abc import Sequence

from mtdist.cluster.worker.backend import Connection
from mtdist.data.batching import count_padded_tokens
from mtdist.data.corpus import Indices
from mtdist.training.data import TrainingData
from mtdist.training.reports.link_cost import LinkCost
from mtdist.training.step import TrainingStep
from mtdist.training.validation.text_validator import TextValidator
from mtdist.training.validation.validator import Validator


def dry_run(
    step: TrainingStep,
    validator: Validator | TextValidator,
    data: TrainingData,
    connection: Connection,
    micro_batches: Sequence[Indices],
) -> None:
    """Try the epoch's most demanding batches, and log the link's cost. No state changes."""
    config, group, parameters = step.config, connection.group, step.state.parameters
    epoch = step.state.train_state.epoch
    corpus = data.open_corpus(epoch)
    # Of equally demanding batches the first is taken, which should not be one that is done.
    done = step.state.train_state.next_micro_batch
    micro_batches = [*micro_batches[done:], *micro_batches[:done]]
    sizes = [count_padded_tokens(corpus, micro_batch) for micro_batch in micro_batches]
    indices = range(len(micro_batches))
    # Attention's memory grows with the square of the length, and all else with the tokens.
    longest = max(indices, key=lambda index: sizes[index] ** 2 / len(micro_batches[index]))
    largest = max(indices, key=sizes.__getitem__)
    # Flash attention rounds every sentence up to a block, so its buffers grow with their number.
    most_sentences = max(micro_batches, key=len)
    step.dry_run(corpus, micro_batches[longest])
    if len(most_sentences) > len(micro_batches[largest]):
        step.dry_run(corpus, most_sentences)
    seconds = step.dry_run(corpus, micro_batches[largest])
    if data.valid:  # validation comes before the save, so a failure there would lose the epoch
        model = step.state.gather_model()
        for split in data.valid:
            validator.dry_run(model, split)
    if connection.busbw and not parameters.is_sharded:
        LinkCost(
            config.link,
            connection.busbw,
            parameters.trainable_size,
            micro_batch_seconds=max(group.all_gather_list(seconds)),
            micro_batches=config.count_micro_batches_per_update(epoch),
            world_size=group.world_size,
            is_total_fixed=config.batches.micro_batches_per_update is not None,
            chosen_max_tokens=(config.preparation.choices or {}).get("max_tokens"),
        ).log()
