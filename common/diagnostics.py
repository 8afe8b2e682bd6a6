"""What every actor-critic logs about an update, under the same names."""

from torch import Tensor


def loss_report(values: Tensor, returns: Tensor, **terms: Tensor) -> dict[str, float]:
    """Each term's mean, and the share of the returns' variance that the critic explains.

    That is 1 for a perfect critic and 0 for a constant one. Worse is shown as no less than -1.
    """
    report = {name: term.detach().mean().item() for name, term in terms.items()}
    if returns.numel() > 1 and (variance := returns.var(correction=0).item()):
        unexplained = (returns - values.detach()).var(correction=0).item() / variance
        report["explained_variance"] = max(1 - unexplained, -1.0)
    return report
