"""Each check here returns what it found, or raises. Its docstring is its line in `--list`."""

import re
import resource

import torch

from mtdist.checkpoint.file import read_checkpoint

from .finetuning import finetuning
from .lab import Lab, NotRunError, require
from .speed import speed
from .toy import ALONE, SHORT_RUN, TOLERANCES, compare, prepare_data, train_models, train_on_cpu

_ALLOCATOR_BYTES = 768 * 2**20
_HOST_BYTES = 1400 * 2**20  # which must hold torch itself too


def doctor(lab: Lab) -> str:
    """mtdist doctor finds nothing wrong."""
    return lab.run("doctor")[0]


def precisions(lab: Lab) -> str:
    """Training follows the CPU in each precision that the card is fast in."""
    cpu = train_on_cpu(lab)
    lab.run(*(f"{ALONE} --precision {name} --save-dir short-{name}" for name in lab.precisions))
    return "\n".join(compare(lab, f"short-{p}", cpu, TOLERANCES[p]) for p in lab.precisions)


def learning(lab: Lab) -> str:
    """The toy language is learned in 16 bits, or in fp32 on a card without them."""
    scores = {name: lab.records(name, "valid")[-1]["bleu"] for name in train_models(lab)}
    return "\n".join(require(s >= 80, f"{name}: BLEU {s:.1f}") for name, s in scores.items())


def decoding(lab: Lab) -> str:
    """Beam search gives the CPU's translations, in fp32 and in 16 bits."""
    translate = f"translate {train_models(lab)[0]}/checkpoint_last.pt -i text/valid.en"
    flags = {"cpu": "--cpu"} | {name: f"--precision {name}" for name in lab.precisions}
    lab.run(*(f"{translate} {flag} -o {name}.txt" for name, flag in flags.items()))
    expected, findings = (lab.folder / "cpu.txt").read_text().splitlines(), []
    for name in lab.precisions:
        found = (lab.folder / f"{name}.txt").read_text().splitlines()
        same = sum(a == b for a, b in zip(found, expected, strict=True))
        finding = f"{lab.device} in {name}: {same} of {len(expected)} lines equal the CPU's in fp32"
        findings.append(
            require(same / len(expected) >= (0.99 if name == "fp32" else 0.95), finding)
        )
    return "\n".join(findings)


def nccl(lab: Lab) -> str:
    """Two ranks over NCCL follow the CPU."""
    cpu = train_on_cpu(lab)
    lab.finish(lab.start_pair(f"{SHORT_RUN} --no-fallback --save-dir pair"))
    return f"{_require_nccl(lab, 'pair')}\n{compare(lab, 'pair', cpu)}"


def compression(lab: Lab) -> str:
    """Two ranks that send their gradients in bf16 follow the CPU, in each precision."""
    cpu, findings = train_on_cpu(lab), []
    for precision in lab.precisions:
        run, flags = f"compressed-{precision}", f"--precision {precision} --grad-compress bf16"
        lab.finish(lab.start_pair(f"{SHORT_RUN} {flags} --no-fallback --save-dir {run}"))
        findings += [_require_nccl(lab, run), compare(lab, run, cpu, TOLERANCES["bf16"])]
    return "\n".join(findings)


def fallback(lab: Lab) -> str:
    """A real failure of NCCL ends in a run over gloo that follows the CPU."""
    cpu = train_on_cpu(lab)
    # NCCL refuses two ranks on one card of one host.
    lab.finish(lab.start_pair(f"{SHORT_RUN} --save-dir fallen", as_two_hosts=False))
    start = lab.records("fallen", "start")[-1]
    finding = f"over {start['backend']}, because {start['reason']}"
    cause = "NCCL error" if lab.on_gpu else "NCCL cannot start"
    require(start["backend"] == "gloo" and cause in start["reason"], finding)
    return f"{finding}\n{compare(lab, 'fallen', cpu)}"


def killed_peer(lab: Lab) -> str:
    """When a worker is killed under NCCL, the run goes on over NCCL from its checkpoint."""
    prepare_data(lab)
    flags = "--max-update 300 --save-interval-updates 40 --disable-validation --save-dir killed"
    pair = lab.start_pair(f"{SHORT_RUN} {flags}")
    saved = lab.folder / "killed/checkpoint_last.safetensors"
    lab.wait_until(lambda: saved.exists() and len(lab.records("killed", "train_inner")) > 50, pair)
    pair[1].kill_workers()
    lab.finish(pair)
    starts = [start["num_updates"] for start in lab.records("killed", "start")]
    last = lab.records("killed", "train_inner")[-1]["num_updates"]
    finding = f"the run started at updates {starts}, and ended at {last}"
    require(len(starts) == 2 and starts[1] > 0 and last == 300, finding)
    return f"{_require_nccl(lab, 'killed')}\n{finding}"


def resume(lab: Lab) -> str:
    """With dropout on, a run that is stopped and resumed follows an unbroken one."""
    prepare_data(lab)
    run = f"{ALONE} --dropout 0.1 --attention-dropout 0.1"
    lab.run(f"{run} --save-dir unbroken", f"{run} --max-update 10 --save-dir resumed")
    lab.run(f"{run} --save-dir resumed")
    starts = [start["num_updates"] for start in lab.records("resumed", "start")]
    finding = require(starts == [0, 10], f"the run started at updates {starts}")
    return f"{finding}\n{compare(lab, 'resumed', 'unbroken')}"


def memory(lab: Lab) -> str:
    """A run whose allocator runs out of memory goes on in slices, with the same updates."""
    prepare_data(lab)
    run = f"{SHORT_RUN} --encoder-ffn-embed-dim 4096 --max-tokens 16384 --max-update 2"
    run += " --disable-validation"
    if lab.on_gpu:
        share = _ALLOCATOR_BYTES / torch.cuda.get_device_properties(lab.device).total_memory
        limit = {"PYTORCH_CUDA_ALLOC_CONF": f"per_process_memory_fraction:{share:.6f}"}
        cramped = lab.start(f"{run} --save-dir cramped", **limit)
    else:
        cramped = lab.start(f"{run} --save-dir cramped")
        cramped.process.rlimit(resource.RLIMIT_DATA, (_HOST_BYTES, _HOST_BYTES))
    log, _ = lab.finish([cramped, lab.start(f"{run} --save-dir roomy")])
    restarts = re.findall(r"out of memory on .*", log)
    require(restarts, f"The memory did not run out.\n{cramped}")
    return "\n".join([*restarts, compare(lab, "cramped", "roomy")])


def muon(lab: Lab) -> str:
    """Muon follows the CPU in each precision."""
    cpu = train_on_cpu(lab, "--optimizer muon")
    lab.run(
        *(f"{ALONE} --optimizer muon --precision {p} --save-dir muon-{p}" for p in lab.precisions)
    )
    # Orthogonalising magnifies the rounding in a gradient's smallest directions.
    return "\n".join(compare(lab, f"muon-{p}", cpu, 2 * TOLERANCES[p]) for p in lab.precisions)


def rdrop(lab: Lab) -> str:
    """R-Drop changes nothing without dropout, and follows the CPU's loss with it."""
    flags, best = "--rdrop-alpha 5 --rdrop-decoder-only --dropout 0.1", lab.precisions[0]
    plain, cpu = train_on_cpu(lab), train_on_cpu(lab, flags)
    lab.run(
        f"{ALONE} --rdrop-alpha 5 --save-dir equal-twins",
        f"{ALONE} {flags} --precision {best} --save-dir rdrop-{best}",
    )
    # The two devices draw other masks, so only the loss is comparable, and loosely.
    noisy = compare(lab, f"rdrop-{best}", cpu, 0.03, ["loss"])
    return f"{compare(lab, 'equal-twins', plain)}\n{noisy}"


def offloading(lab: Lab) -> str:
    """--cpu-offload with --checkpoint-activations follows the CPU."""
    cpu = train_on_cpu(lab)
    lab.run(f"{ALONE} --cpu-offload --checkpoint-activations --save-dir offloaded")
    return compare(lab, "offloaded", cpu)


def sharding(lab: Lab) -> str:
    """FSDP follows the CPU over NCCL, and over gloo, which has no coalesced all-gather."""
    cpu, run = train_on_cpu(lab), f"{SHORT_RUN} --ddp-backend fully_sharded --no-fallback"
    lab.finish(lab.start_pair(f"{run} --checkpoint-activations --save-dir sharded"))
    over_gloo = "--cpu-offload --distributed-backend gloo --save-dir sharded-gloo"
    lab.finish(lab.start_pair(f"{run} {over_gloo}"))
    findings = [compare(lab, name, cpu) for name in ("sharded", "sharded-gloo")]
    return "\n".join([_require_nccl(lab, "sharded"), *findings])


def freezing(lab: Lab) -> str:
    """--freeze keeps the frozen weights exact and follows the CPU, alone and on two ranks."""
    base, best = f"{train_on_cpu(lab)}/checkpoint_last.pt", lab.precisions[0]
    flags = f"--freeze encoder --finetune-from-model {base}"
    lab.run(
        f"{ALONE} {flags} --cpu --save-dir frozen-cpu",
        f"{ALONE} {flags} --cpu-offload --checkpoint-activations --save-dir frozen-lean",
    )
    pair = f"{SHORT_RUN} {flags} --no-fallback"
    lab.finish(lab.start_pair(f"{pair} --precision {best} --save-dir frozen-pair"))
    lab.finish(lab.start_pair(f"{pair} --ddp-backend fully_sharded --save-dir frozen-sharded"))
    initial, findings = read_checkpoint(lab.folder / base).weights, []
    encoder = {name for name in initial if name.startswith("encoder.")}
    for kind, precision in (("lean", "fp32"), ("pair", best), ("sharded", "fp32")):
        run = f"frozen-{kind}"
        weights = read_checkpoint(lab.folder / run / "checkpoint_last.pt").weights
        unchanged = {name for name in initial if torch.equal(weights[name], initial[name])}
        require(unchanged == encoder, f"{run} wrongly kept or moved {sorted(unchanged ^ encoder)}")
        findings.append(compare(lab, run, "frozen-cpu", TOLERANCES[precision]))
    return "\n".join(findings)


def bench(lab: Lab) -> str:
    """mtdist bench gets the right sums over NCCL."""
    table, _ = lab.finish(lab.start_pair("bench -b 8 -e 16M -f 8 -n 5 --no-fallback"))
    require(f"all_reduce over {'nccl' if lab.on_gpu else 'gloo'}" in table, table)
    return f"{table}Two ranks take turns on one device, so these rates say nothing about a link."


def graphs(lab: Lab) -> str:
    """--compile makes one graph of each kind of layer, for batches of any shape."""
    device = lab.device if lab.on_gpu else "meta"  # which takes a GPU's branches
    command = lab.start(f"{device} {lab.precisions[0]}", module=f"{__package__}.graphs")
    return lab.finish([command])[0]


def compiling(lab: Lab) -> str:
    """--compile follows the CPU, in fp32 and in the card's best precision."""
    cpu = train_on_cpu(lab)
    names = sorted({"fp32", lab.precisions[0]}) if lab.on_gpu else ["fp32"]
    for log in lab.run(*(f"{ALONE} --compile --precision {p} --save-dir jit-{p}" for p in names)):
        dropped = re.search(r"going on without --compile.*", log)
        if dropped and "too old" in dropped[0]:
            raise NotRunError(dropped[0])
        require(not dropped, log)
    return "\n".join(compare(lab, f"jit-{name}", cpu, TOLERANCES[name]) for name in names)


def _require_nccl(lab: Lab, run: str) -> str:
    """Require that every attempt of the run used NCCL, or gloo in a rehearsal."""
    backends = {start["backend"] for start in lab.records(run, "start")}
    finding = f"{run} ran over {' and '.join(sorted(backends))}"
    return require(backends == {"nccl" if lab.on_gpu else "gloo"}, finding)


# The most important come first, in case the time runs out.
CHECKS = {
    check.__name__: check
    for check in (
        *(precisions, nccl, fallback, learning, decoding, speed, resume, memory, killed_peer),
        *(finetuning, compression, graphs, muon, rdrop, offloading, sharding, freezing, bench),
        *(doctor, compiling),
    )
}
