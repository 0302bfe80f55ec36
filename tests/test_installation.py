import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from exports import export

ROOT = Path(__file__).parents[1]

USES_THE_BACKEND = """
import torch
layer, x = torch.nn.Linear(2048, 2048, dtype=torch.bfloat16), torch.randn(1, 2048).bfloat16()
with torch.no_grad():
    result = torch.compile(layer, backend="opgraft", options={"strict": True})(x)
    torch.testing.assert_close(result, layer(x), atol=0.02, rtol=0)
import opgraft
print(opgraft.__file__, opgraft.reports()[-1])
"""
ACCELERATES = """
import opgraft, torch, transformers
sizes = dict(hidden_size=128, intermediate_size=256, num_attention_heads=2, vocab_size=64)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
opgraft.accelerate(model.eval(), strict=True).generate(torch.tensor([[5]]), min_new_tokens=4)
print(opgraft.reports()[-1])
"""


def output_of(*command, folder):
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert not finished.returncode, finished.stderr
    return finished.stdout


def built_wheel(folder):
    output_of(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, folder=ROOT)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_holds_every_file_of_the_package_and_no_other(tmp_path):
    names = {n for n in zipfile.ZipFile(built_wheel(tmp_path)).namelist() if ".dist-info" not in n}
    files = (f for f in (ROOT / "opgraft").rglob("*") if f.is_file() and f.suffix != ".pyc")
    assert names == {file.relative_to(ROOT).as_posix() for file in files}
    assert {".toml", ".h", ".wgsl", ".html", ".typed"} <= {Path(name).suffix for name in names}


def test_help_loads_nothing_slow():
    helps = "from opgraft.cli import app; app(['--help'], standalone_mode=False)"
    code = f"import sys; {helps}; print(*sys.modules)"
    text, _, modules = output_of(sys.executable, "-c", code, folder=ROOT).strip().rpartition("\n")
    assert "rewrite" in text
    assert not set(modules.split()) & {"torch", "onnx", "onnxruntime", "xdsl", "numpy", "msgspec"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_environment(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("OPGRAFT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    venv.create(tmp_path / "env", with_pip=True)
    python, opgraft = (tmp_path / "env/bin" / name for name in ("python", "opgraft"))
    package = built_wheel(tmp_path) if source == "wheel" else f"git+file://localhost{ROOT}"
    same_torch = f"torch=={torch.__version__.partition('+')[0]}"
    output_of(python, "-m", "pip", "install", same_torch, package, folder=tmp_path)

    printed = output_of(python, "-c", USES_THE_BACKEND, folder=tmp_path)
    assert printed.startswith(str(tmp_path / "env")) and "grafted 1 of 1 linear" in printed
    layer = torch.nn.Linear(256, 256).bfloat16().float()
    export(layer, [torch.randn(1, 256)], tmp_path / "model.onnx", dynamo=False, opset=17)
    arguments = ["rewrite", "model.onnx", "-o", "fast.onnx", "--verify", "--html", "page.html"]
    assert "Verified" in output_of(opgraft, *arguments, folder=tmp_path)
    assert "linear" in (tmp_path / "page.html").read_text("utf-8")
    timed = output_of(opgraft, "bench", "model.onnx", "--html", "times.html", folder=tmp_path)
    assert "grafted linear" in timed and "Measured" in (tmp_path / "times.html").read_text("utf-8")

    extra = (
        f"{package}[transformers]" if source == "wheel" else f"opgraft[transformers] @ {package}"
    )
    output_of(python, "-m", "pip", "install", same_torch, extra, folder=tmp_path)
    assert "1 of 1 decode_attention" in output_of(python, "-c", ACCELERATES, folder=tmp_path)
