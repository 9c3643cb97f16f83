"""Stands in a config's `_name_or_path` once `patch` has made the model differ from the folder that it came from.

TRL rebuilds its reference model, and a processor that it wasn't given, from that name, and would get stock ones.
Loading from here fails with the advice in config.json. It is a real folder so that model cards name no base model.
"""

from pathlib import Path

FOLDER = str(Path(__file__).parent)
