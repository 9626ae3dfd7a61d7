"""MkDocs hooks: the README as the first page, links to the examples, and the keys from the schema."""

import importlib
from pathlib import Path

from mkdocs.structure.files import File

from fedwin.configs.typed import describe

ROOT = Path(__file__).parents[1]
KEYS = "<!-- keys -->"
SCHEMAS = {
    "simulate": "RunConfig",
    "study": "StudyConfig",
    "check": "CheckConfig",
    "predict": "PredictConfig",
    "evaluate": "EvaluateConfig",
    "adapt": "AdaptConfig",
    "export": "ExportConfig",
    "provision": "ProvisionConfig",
    "serve": "ServeConfig",
    "status": "StatusConfig",
    "stop": "StopConfig",
    "node": "NodeConfig",
    "audit": "AuditConfig",
}


def on_files(files, config):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    beside = [
        *ROOT.glob("examples/*.*"),
        *ROOT.glob("examples/flower_app/*.*"),
        *ROOT.glob("docker/*"),
        *ROOT.glob("[CL]*"),
    ]
    for path in filter(Path.is_file, beside):
        text = path.read_bytes()
        content = text.decode().replace("](docs/", "](") if path.suffix == ".md" else text
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), content=content))
    return files


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("](../", "](")
    return markdown.replace(KEYS, "\n".join(key_tables())) if KEYS in markdown else markdown


def key_tables():
    """A table for each command, without the training keys that it shares with `simulate`."""
    shown = set()
    for command, name in SCHEMAS.items():
        groups = {}
        for key in describe(getattr(importlib.import_module(f"fedwin.{command}"), name)()):
            if key not in shown:
                groups.setdefault(key.name.rpartition(".")[0], []).append(key)
        yield f"\n## fedwin {command}"
        for group, keys in sorted(groups.items()):
            yield f"\n### {group}" if group else ""
            yield from table(keys)
        shown = shown or {key for keys in groups.values() for key in keys}


def table(keys):
    yield "\n| Key | Default | Meaning |\n| --- | --- | --- |"
    for key in keys:
        if not key.meaning:
            raise ValueError(f"The schema has no docstring under {key.name}")
        choices = f" One of `{'`, `'.join(key.choices)}`." if key.choices else ""
        yield f"| `{key.name}` | `{key.default}` | {key.meaning}{choices} |"
