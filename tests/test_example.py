import re

import pytest
from programs import ROOT, python, torchrun

EXAMPLE = ROOT / "examples" / "train_ddp.py"


def losses(result):
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def test_training_converges_follows_one_process_and_repeats_exactly(device):
    arguments = [EXAMPLE, "--device", device, "--steps", 40, "--batch", 8]
    first, second = (torchrun(4 if device == "cuda" else 2, *arguments) for _ in range(2))
    assert "ranks over yali" in first.stdout and "checksum" in first.stdout
    assert losses(first)[-1] < losses(first)[0] / 2
    assert losses(first) == pytest.approx(losses(python(*arguments)), abs=1e-3)
    assert first.stdout.split("took")[0] == second.stdout.split("took")[0]
    sharded = torchrun(2, EXAMPLE.with_name("train_fsdp2.py"), *arguments[1:])
    assert losses(sharded) == pytest.approx(losses(first), abs=1e-3)


def test_tensor_parallel_decoding_gives_the_tokens_of_one_process(device):
    arguments = [EXAMPLE.with_name("decode_tensor_parallel.py"), "--device", device, "--width", 64, "--tokens", 24]
    split, alone = (
        result.stdout.splitlines()[0].split()[1:] for result in (torchrun(2, *arguments), python(*arguments))
    )
    assert split == alone and len(alone) == 24 and len(set(alone)) > 1


def test_the_users_text_is_what_it_learns(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Grüße, 世界!\r\n" * 50, encoding="utf-16")
    result = torchrun(3, EXAMPLE, "--device", "cpu", "--steps", 30, "--batch", 8, "--data", text)
    assert losses(result)[-1] < 1


def test_unusable_text_is_named(tmp_path):
    text = tmp_path / "text.txt"
    assert f"cannot read {text}" in python(EXAMPLE, "--data", text, succeeds=False).stderr
    text.write_text("short")
    assert "has 5 bytes" in python(EXAMPLE, "--data", text, succeeds=False).stderr
