"""The settings of a run together with the task and the method that they name."""

from dataclasses import dataclass

from torch import nn

from fedwin.configs.plan import Plan
from fedwin.configs.schema import ModelConfig, TrainingKeys
from fedwin.errors import UserError
from fedwin.federation.tensors import Tensors
from fedwin.methods import Method, build_method, build_model
from fedwin.tasks import Task, build_task


@dataclass(frozen=True)
class Recipe:
    """What the server, a site and a bundle each build once from the plan, and then pass on."""

    plan: Plan
    task: Task
    method: Method

    @classmethod
    def of(cls, settings: TrainingKeys, classes: list[str] | None = None) -> "Recipe":
        """Build it from a run's settings and the agreed classes, or from a plan that already has them."""
        plan = settings if isinstance(settings, Plan) and classes is None else Plan.of(settings, classes)
        recipe = cls(plan, build_task(plan), build_method(plan.method))
        if plan.data.bags and not recipe.method.single_image:
            raise UserError("This method adapts to all of a site's images at once, and cannot serve bags.")
        return recipe

    def model(self, domains: int = 1, start: ModelConfig | Tensors | None = None) -> nn.Module:
        """Build the network with the method's layers. The arguments are those of `build_model`."""
        return build_model(self.plan, self.method, domains=domains, start=start)
