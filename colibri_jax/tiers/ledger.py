"""The one account of committed bytes."""

from collections import Counter

from colibri_jax.errors import BudgetError
from colibri_jax.notation.sizes import format_size
from colibri_jax.tiers.pool import Pool


class Ledger:
    """Memory is entered here before it is touched, so the total cannot pass the budget.

    The pool's blocks get what the accounts leave, up to a limit of their own. The pool keeps to that by itself, so it
    commits slots without asking. A thread changes the ledger only with `Tiers.lock` held, and any may read a figure.
    """

    def __init__(self, pool: Pool, budget_bytes: int, block_limit_bytes: int) -> None:
        self.accounts: Counter[str] = Counter()
        self.peaks: Counter[str] = Counter()
        self._pool, self._block_limit_bytes, self._drawn_bytes = pool, block_limit_bytes, 0
        self.set_budget(budget_bytes)

    @property
    def free_bytes(self) -> int:
        return self.budget_bytes - self._drawn_bytes - self._pool.committed_bytes

    @property
    def free_block_bytes(self) -> int:
        """How much the pool may still grow."""
        return min(self.free_bytes, self._block_limit_bytes - self._pool.committed_bytes)

    def draw(self, account: str, nbytes: int) -> None:
        """Cached blocks are evicted to make the room, and then the prefetches are given up."""
        before = self.accounts[account]
        self.settle(account, before + nbytes)
        if self.free_bytes < 0:
            self._pool.rest()
            self._limit_pool()
        if self.free_bytes < 0:
            left = format_size(self.free_bytes + nbytes)
            self.settle(account, before)
            raise BudgetError(
                f"The budget has {left} left and {account} needs {format_size(nbytes)}. "
                "Raise --memory or shorten --context."
            )
        self.peaks[account] = max(self.peaks[account], self.accounts[account])

    def repay(self, account: str, nbytes: int) -> None:
        self.settle(account, self.accounts[account] - nbytes)

    def settle(self, account: str, nbytes: int) -> None:
        """Set an account to what its owner really holds."""
        self.accounts[account] = nbytes
        self._limit_pool()

    def set_budget(self, nbytes: int) -> None:
        """If more is held than the new budget, `free_bytes` is below zero until enough has been repaid."""
        self.budget_bytes = nbytes
        self._limit_pool()

    def limit_blocks(self, nbytes: int) -> None:
        self._block_limit_bytes = nbytes
        self._limit_pool()

    def _limit_pool(self) -> None:
        self._drawn_bytes = self.accounts.total()
        self._pool.set_limit(min(self._block_limit_bytes, self.budget_bytes - self._drawn_bytes))
