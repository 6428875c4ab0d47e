"""The one loop, with a batch and a rule that only count."""

from kbench.measure.loop import BlockBegins, Stopped, take_blocks


class Counting:
    def __init__(self, *members):
        self.blocks = {member: [] for member in members}

    def has(self, member):
        return member in self.blocks

    def take_block(self, wanted, number):
        for member in wanted:
            self.blocks[member].append(number)
        return 0.0


class AsManyAsItsName:
    def wanted(self, blocks):
        return {member: None for member in (1, 2, 3) if blocks < member}


def test_each_member_gets_the_blocks_that_the_rule_wants_in_its_own_batch():
    batches = Counting(1, 3), Counting(2)
    events = list(take_blocks(batches, AsManyAsItsName()))
    assert [batch.blocks for batch in batches] == [{1: [0], 3: [0, 1, 2]}, {2: [0, 1]}]
    assert [event.waiting for event in events if isinstance(event, BlockBegins)] == [3, 2, 1]
    assert isinstance(events[-1], Stopped)


def test_a_caller_that_stops_is_given_no_further_block():
    batch = Counting(1, 2, 3)
    for event in take_blocks([batch], AsManyAsItsName()):
        if event == BlockBegins(1, waiting=2):
            break
    assert batch.blocks == {1: [0], 2: [0], 3: [0]}
