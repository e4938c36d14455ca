def test_the_toy_pair_is_no_copy_task_and_its_splits_are_disjoint(toy_text):
    source, target = ((toy_text / f"train.{side}").read_text() for side in ("en", "xx"))
    assert not set(source.lower().split()) & set(target.lower().split())
    assert not set(source.splitlines()) & set((toy_text / "test.en").read_text().splitlines())


def test_the_verb_moves_to_the_end_and_agrees_with_its_subject(toy_text):
    sides = ((toy_text / f"train.{side}").read_text().splitlines() for side in ("en", "xx"))
    negated = [(source, target) for source, target in zip(*sides, strict=True) if " not " in source]
    assert {" do not " in source for source, _ in negated} == {True, False}
    for source, target in negated:
        assert target.endswith("anu ne." if " do not " in source else "i ne.")
