"""These tests decode audio files of each format, and cut long ones into clips."""

import os

import numpy as np
import pytest
import soundfile

from mtdist.audio.clips import Clip, split_into_clips
from mtdist.audio.decoding import ClipError, decode
from tests.support.speech import make_tone

FORMATS = [("wav", "PCM_U8"), ("wav", "PCM_24"), ("wav", "FLOAT"), ("flac", "PCM_16")]
FORMATS += [("mp3", "MPEG_LAYER_III"), ("ogg", "VORBIS"), ("ogg", "OPUS")]
each_format = pytest.mark.parametrize(("suffix", "subtype"), FORMATS)


@each_format
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (48_000, 2)])
def test_any_format_rate_and_channels_give_the_same_sound(
    suffix, subtype, rate, channels, tmp_path
):
    sound = np.zeros((rate, channels))
    sound[:, -1] = channels * make_tone(440, 1, rate)  # the other channel is silent
    soundfile.write(path := tmp_path / f"clip.{suffix}", sound, rate, subtype)
    found = Clip(path.rename(tmp_path / "any name.raw")).read()
    assert (found.dtype, len(found)) == (np.float32, 16_000)
    assert np.abs(found - make_tone(440, 1))[800:-800].max() < 0.06


@each_format
def test_a_file_that_is_cut_off_is_damaged(suffix, subtype, tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 4 * 16_000)
    soundfile.write(path := tmp_path / f"clip.{suffix}", noise, 16_000, subtype)
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(ClipError, match=f"clip.{suffix}' is damaged"):
        decode(path)


def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path):
    soundfile.write(path := tmp_path / "clip.wav", make_tone(440, 1), 16_000)
    content = bytearray(path.read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    path.write_bytes(content)
    assert len(decode(path)) == 16_000


def test_what_holds_no_sound_is_refused_at_once(tmp_path):
    soundfile.write(tmp_path / "none.wav", np.zeros(0), 16_000)
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), 16_000, "FLOAT")
    (tmp_path / "empty.wav").touch()
    os.mkfifo(tmp_path / "pipe.wav")
    causes = dict.fromkeys(("none.wav", "nan.wav", "empty.wav"), "damaged")
    for name, cause in (causes | dict.fromkeys(("pipe.wav", ".", "x" * 300), "missing")).items():
        with pytest.raises(ClipError, match=f"is {cause}"):
            decode(tmp_path / name)


@pytest.mark.parametrize("seed", range(20))
def test_damage_gives_sound_or_a_clip_error(seed, tmp_path):
    generator = np.random.default_rng(seed)
    suffix, subtype = FORMATS[seed % len(FORMATS)]
    soundfile.write(path := tmp_path / f"clip.{suffix}", make_tone(440), 16_000, subtype)
    content = np.frombuffer(bytearray(path.read_bytes()), np.uint8)
    content[generator.integers(0, 80, 3)] = generator.integers(0, 256, 3)
    path.write_bytes(content.tobytes())
    try:
        outcome = bool(np.isfinite(Clip(path).read()).all())
    except ClipError as error:
        outcome = error.cause
    assert outcome in (True, "damaged")


@pytest.mark.parametrize("suffix", ["flac", "mp3"])
def test_a_long_file_is_cut_in_its_pauses_and_nothing_is_lost(suffix, tmp_path):
    sound = make_tone(440, 75, 8000)
    for pause in (5, 27, 50):
        sound[pause * 8000 : pause * 8000 + 2400] = 0
    soundfile.write(path := tmp_path / f"long.{suffix}", sound, 8000)
    clips = split_into_clips(path)
    assert [clip.start for clip in clips] == pytest.approx([0, 27.15, 50.15], abs=0.1)
    assert sum(len(clip.read()) for clip in clips) == pytest.approx(75 * 16_000, abs=4)


def test_a_file_just_over_the_limit_leaves_no_scrap(tmp_path):
    soundfile.write(path := tmp_path / "long.wav", make_tone(440, 30.01, 8000), 8000)
    assert all(1 <= clip.seconds <= 30 for clip in split_into_clips(path))
