"""One attack from each of torchattacks, Foolbox and adv-lib."""

from torch import Tensor

from epsbench import Attack, Batch, Target, Threat


class TorchattacksMifgsm(Attack):
    name = "mi-fgsm"
    norms = ("linf",)

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Tensor:
        import torchattacks

        attack = torchattacks.MIFGSM(model.as_module(), eps=threat.radius, alpha=threat.radius / 4)
        return attack(batch.images, batch.labels)


class FoolboxDdn(Attack):
    name = "ddn"
    norms = ("l2",)
    minimizes_norm = True

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Tensor:
        import foolbox

        wrapped = foolbox.PyTorchModel(model.as_module(), bounds=(0, 1), device=batch.images.device)
        return foolbox.attacks.DDNAttack().run(wrapped, batch.images, batch.labels)


class AdvLibFmn(Attack):
    name = "fmn"
    norms = ("l1", "l2")
    minimizes_norm = True

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Tensor:
        from adv_lib.attacks import fmn

        return fmn(model.as_module(), batch.images, batch.labels, norm={"l1": 1, "l2": 2}[threat.norm], steps=100)
