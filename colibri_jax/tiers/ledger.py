"""The one account of committed bytes."""

from collections import Counter

from colibri_jax.errors import BudgetError
from colibri_jax.notation.sizes import format_size


class Ledger:
    """Memory is entered here before it is touched, so the total cannot pass the limit.

    Once the tiers have it, a thread changes it only with `Tiers.lock` held. Any thread may read a figure.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.free_bytes = limit_bytes
        self.accounts: Counter[str] = Counter()
        self.peaks: Counter[str] = Counter()

    def draw(self, account: str, nbytes: int) -> None:
        if nbytes > self.free_bytes:
            raise BudgetError(
                f"The budget has {format_size(self.free_bytes)} left and {account} needs {format_size(nbytes)}. "
                "Raise --memory or shorten --context."
            )
        self.accounts[account] += nbytes
        self.peaks[account] = max(self.peaks[account], self.accounts[account])
        self.free_bytes -= nbytes

    def repay(self, account: str, nbytes: int) -> None:
        self.accounts[account] -= nbytes
        self.free_bytes += nbytes

    def set_limit(self, nbytes: int) -> None:
        """If the accounts hold more than the new limit, `free_bytes` is below zero until enough has been repaid."""
        self.limit_bytes, self.free_bytes = nbytes, nbytes - self.accounts.total()

    def settle(self, account: str, nbytes: int) -> None:
        """Set an account to what its owner really holds."""
        self.accounts[account] = nbytes
        self.free_bytes = self.limit_bytes - self.accounts.total()
