"""Under secure aggregation a site keeps its rows of the bank, to take them out of the sums that it gets."""

from torch import Tensor

from fedwin.clients.store import Store
from fedwin.errors import UserError
from fedwin.federation import tensors
from fedwin.federation.bank import SUM, Bank, is_summed, others_bank
from fedwin.federation.protocol import Request
from fedwin.federation.tensors import Tensors

FORMAT = 1


def keep_row(store: Store, request: Request, site: str, row: Tensor, sent: Tensors) -> None:
    """A round may keep the bank that it `sent`, so its file holds the site's row of that one too."""
    rows = {str(request.round): row.clone()}
    if site in sent and (source := Bank(sent, "pooled").summed_in) is not None:
        rows = {str(source): _row(store, request.run, source)} | rows
    store.write(_name(request.run, request.round), tensors.dump({"format": FORMAT}, rows))
    needed = {_name(request.run, number) for number in (0, *request.keep, request.round)}
    for name in set(store.names(f"secure/{request.run}/rows")) - needed:
        store.delete(name)


def own_banks(store: Store, run: str, site: str, sent: Tensors) -> Tensors:
    """The banks that the server `sent`, by site. A sum becomes the pool of the others."""
    if not is_summed(sent):
        return sent
    bank = Bank(sent, "pooled")
    if site not in bank.sites:
        return bank.sent_to([site])
    return {site: others_bank(sent[SUM], _row(store, run, bank.summed_in or 0), len(bank.sites))}


def _row(store: Store, run: str, number: int) -> Tensor:
    for name in (_name(run, number), *store.names(f"secure/{run}/rows")):
        content = store.read(name)
        if (
            content is not None
            and (row := tensors.load(content, FORMAT, name)[1].get(str(number))) is not None
        ):
            return row
    raise UserError(f"The site's {_name(run, number)} is missing. Restore the site's folder from a backup.")


def _name(run: str, number: int) -> str:
    return f"secure/{run}/rows/round-{number}.safetensors"
