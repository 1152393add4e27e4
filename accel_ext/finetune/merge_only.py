"""Export an adapter as it is, with no data. No model is loaded: each layer is merged from the files."""

import torch

from accel_ext import Accelerator
from accel_ext.data import stop_tokens

from .config.adapter_files import refuse_the_demonstration
from .config.options import Options
from .errors import RecipeError
from .export import disk_space
from .export.exporter import Exporter
from .model import models
from .model.adapting import adapt
from .report.results import write_json
from .report.summary import labelled
from .run.output import choose_output


def export_adapter(options: Options, accelerator: Accelerator) -> int:
    """Merge `--adapter` into its base, for a run that has no data. Returns the exit status."""
    refuse_the_demonstration(options)
    output, config = choose_output(options, accelerator), models.load_config(options)
    tokenizer = models.load_tokenizer(options)
    if (vocabulary := models.vocabulary_of(options, config, tokenizer)).trained:
        raise RecipeError("new tokens need data to be trained on; pass --train_file, or leave them out")
    with torch.device("meta"):
        skeleton = adapt(models.build_model(options, config), options, vocabulary)
    stops = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    stops = stop_tokens(tokenizer, options.eos_token) if options.chat_template or options.eos_token else stops
    exporter = Exporter(options, config, tokenizer)
    exporter.follow(skeleton)
    exporter.rehearse(stops)
    if options.dry_run:
        size = f"{exporter.size() / 2**30:.3g} GiB"
        accelerator.print(labelled("export", f"with no data, nothing is trained, and {size} of weights are written"))
        return 0
    disk_space.refuse(disk_space.shortages(options, exporter, output.folder, updates=0))
    exporter.open_repository(output.folder)
    output.begin()
    accelerator.state.destroy_process_group()
    if accelerator.is_main_process:
        exporter.base.remember()
        with exporter.staged({}, output.folder, stops):
            pass
        write_json({"steps": 0, "exported_step": 0}, output.folder)
        print(labelled("saved", f"{exporter.describe()} and tokenizer in {output.folder}; nothing was trained"))
        exporter.upload(output.folder)
    return 0
