"""Turn a model bundle into one ONNX file, DCN and its bank included, for any batch size.

  python -m fedwin.export bundle=RUN/model out=model.onnx

The file is checked against PyTorch in ONNX Runtime before it is written. It needs
`pip install 'fedwin[onnx]'`. docs/new-hospital.md describes its input, outputs and metadata.
"""

import sys
from collections.abc import Sequence

from fedwin.cli import console, run_command, show_progress
from fedwin.configs.command_schema import ExportConfig
from fedwin.loading import importing


def _export(config: ExportConfig) -> None:
    with importing():
        from fedwin.workflows.export import export_bundle

    with show_progress():
        difference = export_bundle(config)
    console.print(f"Wrote {config.out}. ONNX Runtime and PyTorch differ by at most {difference:.1e}.")


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(ExportConfig, _export, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
