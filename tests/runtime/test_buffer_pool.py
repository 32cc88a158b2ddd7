"""Which blocks a `StepPool` keeps."""

import weakref

from gradkiln.runtime.buffer_pool import StepPool


class Thing:
    """A block or a holder."""


class Borrower:
    def __init__(self):
        self.pool, self.made, self.sizes = StepPool(), 0, weakref.WeakKeyDictionary()

    def new_block(self, nbytes):
        self.made += 1
        self.sizes[block := Thing()] = nbytes
        return block

    def step(self, sizes):
        """Hold blocks of these sizes at the same time, and then drop them."""
        holder, blocks = Thing(), set()
        for nbytes in sizes:
            blocks.add(block := self.pool.take(nbytes, self.new_block))
            self.pool.lend(block, nbytes, holder)
            assert self.sizes[block] == nbytes
        assert len(blocks) == len(sizes)


def test_steps_that_take_turns_allocate_only_once():
    borrower = Borrower()
    for _ in range(20):
        borrower.step([*range(100, 200), 100])
        borrower.step([900, 900])
    assert borrower.made == 103


def test_only_spare_blocks_are_freed_on_request():
    borrower, holder = Borrower(), Thing()
    borrower.pool.lend(borrower.pool.take(7, borrower.new_block), 7, holder)
    borrower.step([100, 200])
    borrower.pool.free_spares()
    assert list(borrower.sizes.values()) == [7]


def test_sizes_that_never_repeat_do_not_pile_up():
    borrower = Borrower()
    for size in range(1000, 1100):
        borrower.step([size])
        assert sum(borrower.sizes.values()) <= 2 * size


def test_a_peak_is_forgotten():
    borrower = Borrower()
    borrower.step([100] * 10)
    for _ in range(40):
        borrower.step([100])
    assert len(borrower.sizes) == 1 and borrower.made == 10
