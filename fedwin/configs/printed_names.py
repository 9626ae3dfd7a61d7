"""How papers print each method's name."""

PRINTED_NAMES = {
    "adabn": "AdaBN",
    "bin": "BIN",
    "cnsn": "CNSN",
    "dcn": "DCN",
    "fact": "FACT",
    "fedadam": "FedAdam",
    "fedavg": "FedAvg",
    "fedbn": "FedBN",
    "fedprox": "FedProx",
    "fedsr": "FedSR",
    "fedwin": "FedWIN",
    "fedwin_plus": "FedWIN+",
    "ga": "GA",
    "group_norm": "GN",
    "harmofl": "HarmoFL",
    "ibn_a": "IBN-a",
    "ibn_b": "IBN-b",
    "instance_norm": "IN",
    "lcn": "LCN",
    "mixstyle": "MixStyle",
    "probe": "Probes",
    "rbn": "RBN",
    "rsc": "RSC",
    "scaffold": "SCAFFOLD",
    "silobn": "SiloBN",
    "sn": "SN",
    "snr": "SNR",
    "tent": "Tent",
    "win": "WIN",
    "win_win": "WIN-WIN",
    "win_win_early": "WIN-WIN (early)",
    # A study's arms that are no preset
    "deepall": "DeepAll",
    "aug_mix": "AugMix",
    "auto_augment": "AutoAugment",
    "cutmix": "CutMix",
    "rand_augment": "RandAugment",
    "random_erasing": "Random erasing",
}


def printed_name(name: str) -> str:
    """For a preset or a study's arm. Any other name, such as a user's variant, stays as it is."""
    return PRINTED_NAMES.get(name, name)
