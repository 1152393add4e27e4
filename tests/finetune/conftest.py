import pytest

from accel_ext.compile import compiler
from recipes import clm
from recipes import dpo as dpo_script
from recipes import grpo as grpo_script
from tests.data.support import chats, write_jsonl
from tests.finetune import rewards
from tests.finetune.adapters import WORDS
from tests.finetune.preferences import HELD_OUT, TRAIN
from tests.finetune.support import TEXT, Run, as_flags, save_model
from tests.support import reset_accelerate


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """It has dropout, biases and a tied head."""
    return save_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(autouse=True)
def blank_picture(request, monkeypatch):
    """Drawing the loss curve is a large part of a short run, so only the tests marked `draws` do it."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("accel_ext.finetune.report.results._plot", lambda lines, evaluations, path: path.touch())


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Every run writes a checkpoint, and flushing one matters only if the power fails."""
    monkeypatch.setattr("accel_ext.checkpoint.folders._flush", lambda path: None)


@pytest.fixture
def chat_file(tmp_path):
    return write_jsonl(tmp_path / "chat.jsonl", chats(40))


@pytest.fixture
def flags(llama, tmp_path, monkeypatch):
    """The command line of a short run into the folder `name`.

    Tests give one file as both sides to compare the two losses with one oracle, so here its rows are trained on.
    """

    def flags(name, **options):
        usual = {
            "model_name_or_path": llama,
            "train_file": TEXT,
            "block_size": 64,
            "per_device_train_batch_size": 4,
            "learning_rate": 3e-3,
            "max_train_steps": 4,
            "sample_tokens": 0,
            "cache_dir": tmp_path / "cache",
            "output_dir": tmp_path / name,
        }
        options = usual | options
        if options["train_file"] == options.get("validation_file"):
            monkeypatch.setattr(
                "accel_ext.data.held_out.copies.Copies.removed_from", lambda self, documents, tally: documents
            )
        return as_flags(options)

    return flags


@pytest.fixture
def recipe(flags, tmp_path, capsys, monkeypatch):
    """Run the recipe in this process, on the CPU. It must succeed, unless `fails`."""
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")

    def recipe(name="out", fails=False, **options):
        reset_accelerate()
        capsys.readouterr()
        run = Run(tmp_path / name, clm.main(flags(name, **options)), *capsys.readouterr())
        assert bool(run.status) == fails and "could not be evaluated" not in run.out, run.out + run.err
        return run

    return recipe


@pytest.fixture
def short(recipe, tmp_path):
    """Two updates on one row, which is also the held-out data."""
    (text := tmp_path / "words.txt").write_text(WORDS)
    usual = {"train_file": text, "validation_file": text, "block_size": 128, "max_train_steps": 2}
    return lambda *name, **options: recipe(*name, **usual | {"model_name_or_path": None} | options)


@pytest.fixture
def dpo(flags, tmp_path, capsys, monkeypatch):
    """Run the DPO recipe in this process, on the CPU. An epoch is three updates, and ends with a short batch."""
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr(compiler, "backend_of", lambda plugin: "aot_eager")
    usual = {
        "train_file": write_jsonl(tmp_path / "pairs.jsonl", TRAIN),
        "validation_file": write_jsonl(tmp_path / "held_out.jsonl", HELD_OUT),
        "per_device_eval_batch_size": 3,
        "block_size": 128,
    }

    def dpo(name="out", fails=False, **options):
        reset_accelerate()
        capsys.readouterr()
        run = Run(tmp_path / name, dpo_script.main(flags(name, **usual | options)), *capsys.readouterr())
        assert bool(run.status) == fails and "could not be evaluated" not in run.out, run.out + run.err
        return run

    return dpo


@pytest.fixture
def rewarded(tmp_path):
    """Options that run the GRPO recipe."""
    prompts = write_jsonl(tmp_path / "prompts.jsonl", rewards.PROMPTS)
    return {
        "train_file": prompts,
        "reward": f"{rewards.__file__}:low_tokens",
        "num_generations": 4,
        "max_completion_length": 6,
        "per_device_train_batch_size": 8,
    }


@pytest.fixture
def grpo(flags, rewarded, tmp_path, capsys, monkeypatch):
    """Run the GRPO recipe in this process, on the CPU."""
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")

    def grpo(name="out", fails=False, **options):
        reset_accelerate()
        capsys.readouterr()
        run = Run(tmp_path / name, grpo_script.main(flags(name, **rewarded | options)), *capsys.readouterr())
        assert bool(run.status) == fails, run.out + run.err
        return run

    return grpo
