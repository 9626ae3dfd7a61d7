"""FedAvg (McMahan et al., 2017): ordinary batch norm, averaged like every other tensor."""

from fedwin.methods.base import Method

METHOD = Method
PRINTED_NAME = "FedAvg"
