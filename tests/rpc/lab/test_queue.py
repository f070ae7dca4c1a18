"""The matchmaker alone: no sockets, and a clock that the test winds."""

import collections
import gc
import math
import random
import sys

import pytest

from packcall.rpc._tracker._matchmaker import MAX_HOLDINGS, Matchmaker
from packcall.rpc._wire._lab_messages import Grant, Holding, NoBoard, Request, Status
from support.lab_peers import FREE, agreement, entry

pytestmark = pytest.mark.one_binding

BUSY = Status("busy", "someone")


class FakeBoard:
    """It keeps a real board's rules. Messages wait in both directions until they are delivered."""

    def __init__(self, lab, name, key="coral", **options):
        self.lab, self.entry = lab, entry(name, key, **options)
        self.inbox, self.outbox = collections.deque(), collections.deque()
        self.state, self.kept_for, self.heard = self.entry.status.state, None, b""
        self.replaced = False
        self.handle = lab.matchmaker.add_board(self, self.entry, "10.0.0.7")

    def reserve(self, token, holder):
        self.inbox.append((token, holder))
        self.lab.on_reserve(self, holder)

    def unreserve(self, token):
        self.inbox.append((token, None))

    def replace(self):
        self.replaced = True

    def read(self):
        token, holder = self.inbox.popleft()
        if holder is not None:
            self.heard = token
            if self.state == "free":
                self.kept_for = token
                self.become("reserved")
            else:
                self.become(self.state)
        elif self.state == "reserved" and self.kept_for == token:
            self.become("free")

    def become(self, state):
        self.state = state
        kept = state == "reserved" and self.kept_for == self.heard
        self.outbox.append(Status(state, "", 0, self.heard, kept))

    def write(self):
        self.lab.matchmaker.report(self.handle, self.outbox.popleft())

    def settle(self):
        while self.inbox or self.outbox:
            self.write() if self.outbox else self.read()

    def release(self):
        self.become("free")
        self.settle()

    def leave(self):
        self.lab.matchmaker.remove_board(self.handle)


class FakeWaiter:
    def __init__(self, lab, holder, key="coral", **options):
        self.lab, self.request, self.outcome = lab, Request(key, holder, **options), None
        self.order = -self.request.priority, lab.now - self.request.waited_secs, len(lab.waiters)
        self.left = False
        lab.waiters[holder] = self
        self.handle = lab.matchmaker.add_waiter(self, self.request)

    def conclude(self, outcome):
        assert self.outcome is None
        assert not self.left
        self.outcome = outcome

    def leave(self):
        self.left = True
        self.lab.matchmaker.remove_waiter(self.handle)

    def standing(self):
        return self.lab.matchmaker.standing(self.handle)


class FakeLab:
    def __init__(self):
        self.now, self.waiters = 0.0, {}
        self.matchmaker = Matchmaker(lambda: self.now)

    def board(self, *args, **options):
        return FakeBoard(self, *args, **options)

    def waiter(self, *args, **options):
        return FakeWaiter(self, *args, **options)

    def on_reserve(self, board, holder):
        pass

    def queue(self):
        return [each.holder for each in self.matchmaker.summary().waiters]

    def names(self):
        return [each.name for each in self.matchmaker.summary().boards]


@pytest.fixture
def fake():
    lab = FakeLab()
    lab.matchmaker.end_grace()
    return lab


def test_a_waiter_is_told_only_when_the_board_has_agreed(fake):
    board, ann = fake.board("a", host=None, port=9091), fake.waiter("ann")
    assert ann.outcome is None
    board.settle()
    assert ann.outcome == Grant("a", "10.0.0.7", 9091, board.kept_for)
    assert len(board.kept_for) == 16
    assert fake.queue() == []


def test_priority_comes_first_and_then_arrival(fake):
    board = fake.board("a", status=BUSY)
    for holder, priority in ("low", -1), ("first", 1), ("second", 1), ("high", 5):
        fake.waiter(holder, priority=priority)
    fake.waiter("back", waited_secs=30)
    order = ["high", "back", "first", "second", "low"]
    for served, holder in enumerate(order):
        assert fake.queue() == order[served:]
        assert fake.waiters["low"].standing().place == len(order) - served
        board.release()
        assert fake.waiters[holder].outcome


def test_the_longest_idle_board_is_granted(fake):
    a, b = fake.board("a", status=BUSY), fake.board("b")
    a.release()
    fake.waiter("ann")
    assert b.inbox
    assert not a.inbox


def test_one_who_names_a_board_holds_up_nobody_else(fake):
    a, b = fake.board("a", status=BUSY), fake.board("b", status=BUSY)
    ann, bob, cy = fake.waiter("ann", board="a"), fake.waiter("bob"), fake.waiter("cy")
    b.release()
    assert (ann.outcome, bob.outcome.board) == (None, "b")
    a.release()
    assert (ann.outcome.board, cy.outcome) == ("a", None)


def test_an_avoided_board_serves_only_when_it_is_the_last(fake):
    a, b = fake.board("a"), fake.board("b", status=BUSY)
    ann = fake.waiter("ann", avoid=["a"])
    assert not a.inbox
    b.leave()
    a.settle()
    assert ann.outcome.board == "a"


def test_a_board_that_comes_back_is_not_missed_by_those_who_avoid_the_rest(fake):
    a, _ = fake.board("a"), fake.board("b", status=BUSY, instance=b"b")
    fake.waiter("ann", avoid=["a"])
    fake.board("b", status=BUSY, instance=b"b")
    assert not a.inbox


@pytest.mark.parametrize("mishap", ["refuses", "dies", "stalls"])
def test_a_waiter_keeps_its_place_when_the_board(fake, mishap):
    a, b = fake.board("a"), fake.board("b", status=BUSY)
    ann, bob = fake.waiter("ann"), fake.waiter("bob")
    if mishap == "refuses":
        a.become("busy")
    elif mishap == "dies":
        a.leave()
    else:
        fake.matchmaker.set_stalled(a.handle, True)
    a.settle()
    assert fake.queue() == ["ann", "bob"]
    b.release()
    assert (ann.outcome.board, bob.outcome) == ("b", None)


def test_a_stalled_board_serves_again_once_it_answers(fake):
    board = fake.board("a")
    fake.matchmaker.set_stalled(board.handle, True)
    ann = fake.waiter("ann")
    assert not board.inbox
    fake.matchmaker.set_stalled(board.handle, False)
    board.settle()
    assert ann.outcome


def test_a_status_from_before_the_question_is_no_answer(fake):
    board, ann = fake.board("a"), fake.waiter("ann")
    for stale in FREE, BUSY, agreement(b"an older token"), FREE:
        fake.matchmaker.report(board.handle, stale)
    assert (ann.outcome, len(board.inbox)) == (None, 1)


def test_a_board_that_was_kept_for_one_who_left_goes_to_the_next(fake):
    board, ann, bob = fake.board("a"), fake.waiter("ann"), fake.waiter("bob")
    ann.leave()
    board.settle()
    assert bob.outcome.token == board.kept_for


def test_a_refusal_lists_what_there_is(fake):
    fake.board("b"), fake.board("a"), fake.board("p", "pi")
    fake.waiter("patient", "jetson", wait_for_key=True)
    assert fake.waiter("ann", "jetson").outcome == NoBoard(["coral", "pi"])
    assert fake.waiter("bob", board="p").outcome == NoBoard(["coral", "pi"], ["a", "b"])
    assert fake.queue() == ["patient"]


def test_the_grace_ends_only_for_those_whose_board_never_came():
    fake = FakeLab()
    typo, wrong = fake.waiter("typo", "carol"), fake.waiter("wrong", board="z")
    fake.waiter("ann"), fake.waiter("named", board="a")
    fake.waiter("patient", "pi", wait_for_key=True)
    fake.waiter("gone", "carol").leave()
    fake.board("a", status=BUSY).leave()
    fake.board("b", status=BUSY)
    assert typo.outcome is None
    fake.matchmaker.end_grace()
    assert (typo.outcome, wrong.outcome) == (NoBoard(["coral"]), NoBoard(["coral"], ["b"]))
    assert fake.queue() == ["ann", "named", "patient"]


def test_waiters_outlast_the_last_board_of_their_key(fake):
    board, ann = fake.board("a", status=BUSY), fake.waiter("ann")
    board.leave()
    assert (ann.standing().place, ann.standing().boards) == (1, 0)
    assert fake.waiter("bob").outcome == NoBoard([])
    fake.board("b").settle()
    assert ann.outcome.board == "b"


@pytest.mark.parametrize(
    "again", [{"instance": b"1", "host": "10.0.0.8"}, {"instance": b"2"}], ids=["moved", "rebooted"]
)
def test_a_server_that_registers_again_replaces_its_entry(fake, again):
    old, ann = fake.board("a", instance=b"1"), fake.waiter("ann")
    new = fake.board("a", **again)
    old.settle()
    old.leave()
    assert (old.replaced, ann.outcome, fake.names()) == (True, None, ["a"])
    new.settle()
    assert ann.outcome.token == new.kept_for


def test_namesakes_are_told_apart_by_address(fake):
    one, two = fake.board("pi", port=1), fake.board("pi", port=2)
    assert fake.names() == ["pi@127.0.0.1:1", "pi@127.0.0.1:2"]
    ann, bob = fake.waiter("ann", avoid=["pi@127.0.0.1:1"]), fake.waiter("bob", board="pi")
    one.settle(), two.settle()
    assert (ann.outcome.board, bob.outcome.board) == ("pi@127.0.0.1:2", "pi@127.0.0.1:1")
    one.leave()
    assert fake.names() == ["pi"]
    cy = fake.waiter("cy", board=ann.outcome.board)
    two.release()
    assert cy.outcome.port == 2


def test_a_long_name_that_is_shared_can_still_be_asked_for(fake):
    fake.board("x" * 256, port=1), fake.board("x" * 256, port=2)
    assert [len(name) for name in set(fake.names())] == [256, 256]


def test_times_run_on_and_stay_finite(fake):
    fake.board("a", status=Status("busy", "bob", 5))
    fake.board("p", "pi", status=Status("busy", "bob", math.inf))
    ann, _ = fake.waiter("ann"), fake.waiter("cy", "pi", waited_secs=math.inf)
    fake.now += 2
    assert ann.standing().holdings == [Holding("a", "bob", 7)]
    summary = fake.matchmaker.summary()
    assert summary.waiters[0].waited_secs == 2
    assert math.isfinite(summary.boards[1].held_secs + summary.waiters[1].waited_secs)


def test_there_is_news_only_when_more_than_time_has_passed(fake):
    board, ann = fake.board("a", status=BUSY), fake.waiter("ann")
    for change in (
        lambda: None,
        lambda: fake.waiter("boss", priority=2),
        board.release,
        board.leave,
    ):
        change()
        assert fake.matchmaker.changed_standing(ann.handle) == ann.standing()
        fake.now += 1
        assert fake.matchmaker.changed_standing(ann.handle) is None


def test_the_work_of_a_grant_does_not_grow_with_the_lab():
    def lines_run(size):
        fake = FakeLab()
        boards = [fake.board(f"b{n}", status=BUSY) for n in range(size)]
        for n in range(size):
            fake.board(f"idle{n}", "pi")
            fake.waiter(f"named{n}", board=f"b{n}", priority=2 if n else 0)
            fake.waiter(f"any{n}")
        lines = []
        before = sys.gettrace()
        gc.collect()  # Or the finalizers of other tests would be counted.
        sys.settrace(trace := lambda *event: lines.append(None) or trace)
        try:
            boards[0].release()
            standing = fake.waiter("new").standing()
            fake.waiter("at once", "pi").leave()
        finally:
            sys.settrace(before)
        assert fake.waiters["any0"].outcome
        assert (standing.boards, len(standing.holdings)) == (size, MAX_HOLDINGS)
        return len(lines)

    assert lines_run(1000) == lines_run(10)


class RandomLab(FakeLab):
    """Anything happens in any order, and a plain search over everything says what is right."""

    NAMES, KEYS = ("a", "b", "c", "d"), ("coral", "coral", "coral", "pi")

    def __init__(self, seed):
        super().__init__()
        self.random, self.boards, self.asked = random.Random(seed), [], []
        self.grants = 0

    def on_reserve(self, board, holder):
        self.asked.append((board, self.waiters[holder]))

    def waiting(self):
        present = (each for each in self.waiters.values() if not (each.left or each.outcome))
        return sorted(present, key=lambda each: (each.request.key, each.order))

    def matching(self, request):
        boards = (each for each in self.boards if each.entry.key == request.key)
        return [each for each in boards if request.board in (None, each.entry.name)]

    def suits(self, board, waiter):
        matching = self.matching(waiter.request)
        liked = [each for each in matching if each.entry.name not in waiter.request.avoid]
        return board in (liked or matching)

    def add_board(self):
        pick = self.random.choice
        options = {"port": pick([1, 2]), "instance": self.random.randbytes(1)}
        board = self.board(pick(self.NAMES), pick(self.KEYS), status=pick([FREE, BUSY]), **options)
        self.boards = [each for each in self.boards if not each.replaced] + [board]

    def add_waiter(self):
        pick = self.random.choice
        self.waiter(
            f"w{len(self.waiters)}",
            pick(self.KEYS),
            priority=pick([0, 1, 1, 2]),
            board=pick([None, None, None, pick(self.NAMES)]),
            avoid=self.random.sample(self.NAMES, pick([0, 0, 1, 3])),
            wait_for_key=pick([False, True]),
            waited_secs=pick([0, 0, 0, 20]),
        )

    def step(self):
        self.now += self.random.choice([0, 1])
        draw, waiting = self.random.random(), self.waiting()
        board = self.boards and self.random.choice(self.boards)
        if draw < 0.04 or not board:
            self.add_board()
        elif draw < 0.07:
            self.boards.remove(board)
            board.leave()
        elif draw < 0.10:
            self.matchmaker.set_stalled(board.handle, draw < 0.08)
        elif draw < 0.22:
            self.add_waiter()
        elif draw < 0.26 and waiting:
            self.random.choice(waiting).leave()
        elif draw < 0.27:
            self.random.choice([self.matchmaker.begin_grace, self.matchmaker.end_grace])()
        elif draw < 0.40:  # A session begins or ends, or a grant expires.
            board.become("busy" if board.state != "busy" and draw < 0.30 else "free")
        elif draw < 0.70 and board.inbox:
            board.read()
        elif board.outbox:
            status = board.outbox[0]
            board.write()
            for waiter in (each for each in waiting if each.outcome):
                self.grants += 1
                assert status.kept
                assert waiter.outcome.token == status.token

    def check(self):
        waiting = self.waiting()
        assert self.queue() == [each.request.holder for each in waiting]
        places = collections.Counter()
        for waiter in waiting:
            places[waiter.request.key] += 1
            assert waiter.standing().place == places[waiter.request.key]
            assert waiter.standing().boards == len(self.matching(waiter.request))
        unpaired = [each for each in waiting if not each.handle.board]
        for board in (each for each in self.boards if each.handle.available):
            assert not any(self.suits(board, each) for each in unpaired)
        for board, waiter in self.asked:
            assert self.suits(board, waiter)
            assert not any(self.suits(board, it) and it.order < waiter.order for it in unpaired)
        self.asked.clear()
        paired = [each.handle.board for each in waiting if each.handle.board]
        assert len(set(paired)) == len(paired)
        assert len(set(labels := self.matchmaker_labels())) == len(labels) == len(self.boards)

    def matchmaker_labels(self):
        return [(each.key, each.name) for each in self.matchmaker.summary().boards]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_events_keeps_the_rules(seed):
    lab = RandomLab(seed)
    for _ in range(1200):
        lab.step()
        lab.check()
    tokens = [each.outcome.token for each in lab.waiters.values() if type(each.outcome) is Grant]
    assert len(set(tokens)) == len(tokens) == lab.grants > 10

    # Once the faults stop, all who have a board to wait for are served.
    for board in lab.boards:
        lab.matchmaker.set_stalled(board.handle, False)
    for _ in lab.waiting():
        for board in lab.boards:
            board.release()
    assert not any(lab.matching(each.request) for each in lab.waiting())

    for each in *lab.waiting(), *lab.boards:
        each.leave()
    assert not any(value for value in vars(lab.matchmaker).values() if isinstance(value, dict))
