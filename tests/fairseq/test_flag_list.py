from pathlib import Path

from tests.support.processes import ROOT


def test_the_committed_list_of_flags_is_what_fairseqs_parsers_have(fairseq):
    no_gpus = {"CUDA_VISIBLE_DEVICES": ""}  # some defaults count them
    listed = fairseq.python(Path(__file__).with_name("list_flags.py"), env=no_gpus).stdout
    assert listed == (ROOT / "tests" / "config" / "fairseq_flags.jsonl").read_text()
