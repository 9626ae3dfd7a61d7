"""WIN, DSBN, DCN and the two-view FedWIN layer, with or without batch norm. Needs no Flower."""

from fedwin.nn.autoencoders import Rescaler, Standardiser
from fedwin.nn.base import Conditioning, Window, channels_last
from fedwin.nn.control import (
    autoencoder_parameters,
    bank_from_domains,
    calibrate,
    conditioned_layers,
    gated_layers,
    private_names,
    record_conditioning,
    record_features,
    seed_layers,
    set_bank,
    set_domain,
    set_mixing,
    set_view,
    summarise,
)
from fedwin.nn.conversion import convert
from fedwin.nn.dcn import Conditioned, DomainConditionedNorm2d
from fedwin.nn.dsbn import DomainBatchNorm2d
from fedwin.nn.gated import GatedNorm
from fedwin.nn.kernels import use_reference
from fedwin.nn.losses import nt_xent, symmetric_kl, win_win_loss
from fedwin.nn.statistics import draw_shift, rescaling_error, standardisation_error, summary_row, widen
from fedwin.nn.structure import find_stages
from fedwin.nn.two_view import FedWinNorm2d, forward_views
from fedwin.nn.win import WindowNorm2d

__all__ = [
    "Conditioned",
    "Conditioning",
    "DomainBatchNorm2d",
    "DomainConditionedNorm2d",
    "FedWinNorm2d",
    "GatedNorm",
    "Rescaler",
    "Standardiser",
    "Window",
    "WindowNorm2d",
    "autoencoder_parameters",
    "bank_from_domains",
    "calibrate",
    "channels_last",
    "conditioned_layers",
    "convert",
    "draw_shift",
    "find_stages",
    "forward_views",
    "gated_layers",
    "nt_xent",
    "private_names",
    "record_conditioning",
    "record_features",
    "rescaling_error",
    "seed_layers",
    "set_bank",
    "set_domain",
    "set_mixing",
    "set_view",
    "standardisation_error",
    "summarise",
    "summary_row",
    "symmetric_kl",
    "use_reference",
    "widen",
    "win_win_loss",
]
