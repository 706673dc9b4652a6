"""Generates the thread pool, whose one entry is `fusion_fork_join(task, arguments, count, threads)`.

It runs the task for each n below `count`, as `emitters.cpu.passes.pool_calls` describes. The pool is a few teams, and a
call borrows one. Each member of a team has a slot with a contiguous share of the tasks, and the caller is member 0.

The slots form a tree, so that no thread and no cache line has work that grows with the team:

- Fork. Whoever claims the first task of a share deals the shares of its children.
- Steal. A member claims tasks from the front of its own share, and then from the back of its children's and of a few
  others'. Whoever has dealt a share also visits it, so a member that is slow to arrive holds nothing up.
- Join. A slot counts its unfinished tasks and children. Whoever brings that to zero counts down in the parent.

A claim is one compare-and-swap on a share. A member reads what to run only after its claim succeeds, since the call
cannot end while a claimed task is outstanding. So a member that arrives late can never see a stale job.
"""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from emitters.cpu.passes.pool_calls import FORK_JOIN, PASSED_WORDS
from emitters.cpu.passes.scratch import STACK_BYTES
from emitters.ir.target import Config
from emitters.model.machines import FAN_OUT
from emitters.values.builder import Value
from fusion.native.system import ACQUIRE, RELEASE, SEQUENTIAL, WORD, SystemBuilder
from fusion.options import MAX_THREADS
from hlo.dtypes import PRED, S32, S64, DType

TEAMS = 8

# A waiting thread spins, then also offers its core to others, then sleeps. The times are estimates: the first covers
# the gap between two kernels, and the second the gap between two calls from Python.
YIELD_AFTER_NS = 15_000
SLEEP_AFTER_NS = 300_000
POLLS_PER_CLOCK_READ = 64
FRUITLESS_VISITS = 4  # a member stops stealing after this many empty shares in a row

# What different threads write lies this far apart, since cores fetch cache lines in pairs.
_APART = 128

# A slot. Zero is a valid start for all but the mutex and the condition variable. The job is the same in every slot.
_SHARE, _PENDING, *_JOB = (n * WORD for n in range(7))
_TASK, _ARGUMENTS, _FLOAT_MODE, _FIRST, _COUNT = _JOB
_ASLEEP, _TEAM, _MEMBER = (_APART + n * WORD for n in range(3))
_MUTEX, _CONDITION = 2 * _APART, 3 * _APART
_SLOT_BYTES = 4 * _APART

# A team.
_BORROWED, _STARTED = (n * WORD for n in range(2))
_SLOTS = _APART
_TEAM_BYTES = _SLOTS + MAX_THREADS * _SLOT_BYTES

# The pool.
_CPUS = 0
_FIRST_TEAM = _APART
POOL_BYTES = _APART + _FIRST_TEAM + TEAMS * _TEAM_BYTES  # with room to align it

POOL_SYMBOL = "fusion_pool_v1"  # the pool's address. It is weak, so all the object files of a program share it

# A share is one word: its first task, its end, how many members the call may use, and whether it has yet to be claimed.
_TASK_BITS, _MEMBER_BITS = 24, 12
_UNTOUCHED = 1 << 2 * _TASK_BITS + _MEMBER_BITS

_GOLDEN, _GOLDEN_BITS = 40503, 16  # multiples of the golden ratio spread a thief's visits evenly over the team

_OPAQUE_WORDS = 16  # room for a pthread_attr_t or a sigset_t


def emit_pool(module: ir.Module, config: Config, builder: type[SystemBuilder] = SystemBuilder) -> None:
    """`builder` may be one that also counts what the pool touches."""

    def function(name: str, arity: int, result: DType | None = None, public: bool = False) -> SystemBuilder:
        return builder(module, name, arity, config, result, public)

    _emit_reset(function("fusion_reset_pool", 2, public=True))
    _emit_wake(function("wake", 1))
    _emit_wake_children(function("wake_children", 3))
    _emit_deal(function("deal", 4))
    _emit_report(function("report", 3))
    _emit_drain(function("drain", 3, S64))
    _emit_work(function("work", 3))
    worker = function("worker", 1, result=S64)
    _emit_worker(worker)
    _emit_start_members(function("start_members", 2), worker)
    _emit_borrow_team(function("borrow_team", 1, result=S64))
    _emit_fork_join(function(FORK_JOIN, 4, public=True))


def _slot(team: Value, member: Value | int) -> Value:
    return team + _SLOTS + member * _SLOT_BYTES


def _unpack(share: Value) -> tuple[Value, Value, Value]:
    mask = (1 << _TASK_BITS) - 1
    return share & mask, share >> _TASK_BITS & mask, share >> 2 * _TASK_BITS & (1 << _MEMBER_BITS) - 1


def _children(member: Value, members: Value) -> tuple[Value, Value]:
    first = member * FAN_OUT + 1
    return first, (first + FAN_OUT).min(members).max(first)


def _pool_word(b: SystemBuilder) -> Value:
    return b.global_word(POOL_SYMBOL, linkage="weak")


def _emit_reset(b: SystemBuilder) -> None:
    """(memory, cpus): start afresh in `POOL_BYTES` of zeros, with no threads."""
    memory, cpus = b.words
    pool = (memory + _APART - 1) & -_APART
    b.store(pool + _CPUS, cpus)
    b.store(_pool_word(b), pool, RELEASE)
    b.finish()


# Sleeping and waking


def _wait(b: SystemBuilder, slot: Value, ready: Callable[[], Value]) -> None:
    """Return once `ready` holds or the slot is woken. Whoever makes it hold must then wake the slot."""
    yes, no = b.constant(True, PRED), b.constant(False, PRED)

    def poll() -> Value:
        def again(state: list[Value]) -> list[Value]:
            b.pause()
            return [state[0] + 1]

        (polls,) = b.while_([b.word(0)], lambda state: (state[0] < POLLS_PER_CLOCK_READ) & ~ready(), again)
        return polls < POLLS_PER_CLOCK_READ

    def sleep() -> list[Value]:
        b.store(slot + _ASLEEP, 1, SEQUENTIAL)
        with b.when(~ready()):
            b.call("pthread_mutex_lock", slot + _MUTEX)

            def block(_: list[Value]) -> list[Value]:
                b.call("pthread_cond_wait", slot + _CONDITION, slot + _MUTEX)
                return []

            b.while_([], lambda _: b.load(slot + _ASLEEP).ne(0), block)
            b.call("pthread_mutex_unlock", slot + _MUTEX)
        b.store(slot + _ASLEEP, 0)
        return [yes]

    def spin(waited: Value) -> list[Value]:
        with b.when(waited > YIELD_AFTER_NS):
            b.call("sched_yield")
        return [poll()]

    with b.when(~poll()):
        start = b.nanoseconds()

        def step(_: list[Value]) -> list[Value]:
            waited = b.nanoseconds() - start
            return b.branch(waited > SLEEP_AFTER_NS, [yes], sleep, lambda: spin(waited))

        b.while_([no], lambda state: ~state[0], step)


def _emit_wake(b: SystemBuilder) -> None:
    """(slot)"""
    (slot,) = b.words
    with b.when(b.load(slot + _ASLEEP, SEQUENTIAL).ne(0)):
        b.call("pthread_mutex_lock", slot + _MUTEX)
        b.store(slot + _ASLEEP, 0)
        b.call("pthread_mutex_unlock", slot + _MUTEX)
        b.call("pthread_cond_signal", slot + _CONDITION)
    b.finish()


def _emit_wake_children(b: SystemBuilder) -> None:
    """(team, member, members)"""
    team, member, members = b.words
    b.fence()
    with b.count(*_children(member, members)) as child:
        b.call("wake", _slot(team, child))
    b.finish()


# Running tasks


def _run_task(b: SystemBuilder, task: Value, table: Value, number: Value) -> None:
    b.call_address(task, table, number, *(b.load(table + n * WORD) for n in range(PASSED_WORDS)))


def _emit_deal(b: SystemBuilder) -> None:
    """(team, member, members, a slot with the job): give a member its share."""
    team, member, members, model = b.words
    slot, job = _slot(team, member), {field: b.load(model + field) for field in _JOB}
    for field, value in job.items():
        b.store(slot + field, value)
    first, end = (job[_FIRST] + job[_COUNT] * number / members for number in (member, member + 1))
    first_child, end_of_children = _children(member, members)
    b.store(slot + _PENDING, end - first + end_of_children - first_child)
    b.store(slot + _SHARE, first | end << _TASK_BITS | members << 2 * _TASK_BITS | _UNTOUCHED, RELEASE)
    b.finish()


def _emit_report(b: SystemBuilder) -> None:
    """(team, owner, how many tasks of the owner's share are done)"""
    team, owner, done = b.words

    def count_down(state: list[Value]) -> list[Value]:
        node, amount = state
        was_last = b.fetch_add(_slot(team, node) + _PENDING, -amount).eq(amount)
        with b.when(was_last & node.eq(0)):
            b.call("wake", _slot(team, 0))
        return [(node - 1).max(0) / FAN_OUT, (was_last & node.ne(0)).to(S64)]

    b.while_([owner, done], lambda state: state[1].ne(0), count_down)
    b.finish()


def _emit_drain(b: SystemBuilder) -> None:
    """(team, member, owner) -> how many tasks it ran: all that it could claim of a share, and of those it dealt."""
    team, member, owner = b.words
    slot, stealing = _slot(team, owner), member.ne(owner)

    def claimable(state: list[Value]) -> Value:
        first, end, members = _unpack(state[2])
        return (first < end) & (member < members)

    def claim(state: list[Value]) -> list[Value]:
        done, dealt, share = state
        first, end, members = _unpack(share)
        rest = stealing.select(share - (1 << _TASK_BITS), share + 1) & _UNTOUCHED - 1

        def run() -> list[Value]:
            with b.when(share >= _UNTOUCHED), b.count(*_children(owner, members)) as child:
                b.call("deal", team, child, members, slot)
            # Only the first needs these: the call cannot end, and another begin, while a task is unreported.
            with b.when(done.eq(0) & ~stealing):
                b.call("wake_children", team, member, members)
            with b.when(done.eq(0) & member.ne(0)):
                b.change_float_mode(b.get_float_mode(), b.load(slot + _FLOAT_MODE))
            _run_task(b, b.load(slot + _TASK), b.load(slot + _ARGUMENTS), stealing.select(end - 1, first))
            return [done + 1, (share >= _UNTOUCHED).select(members, dealt), rest]

        claimed = b.compare_and_swap(slot + _SHARE, share, rest)
        return b.branch(claimed, state, run, lambda: [done, dealt, b.load(slot + _SHARE)])

    done, dealt, share = b.while_([b.word(0), b.word(0), b.load(slot + _SHARE)], claimable, claim)
    b.call("report", team, owner, done)
    with b.when(done.eq(0) & ~stealing):  # thieves took it all, and the children may still have theirs
        b.call("wake_children", team, member, _unpack(share)[2])

    def visit(child: Value, total: list[Value]) -> list[Value]:
        return [total[0] + b.call("drain", team, member, child, result=S64)]

    b.finish(b.fold(*_children(owner, dealt), 1, [done], visit)[0].raw)


def _emit_work(b: SystemBuilder) -> None:
    """(team, member, members): run its own share, and then steal for as long as that is fruitful."""
    team, member, members = b.words
    b.call("drain", team, member, member, result=S64)
    patience = (2 * members - 3).min(FRUITLESS_VISITS)  # enough to visit everyone in a small team

    def steal(state: list[Value]) -> list[Value]:
        visit, fruitless = state
        owner = member + 1 + ((visit * _GOLDEN & (1 << _GOLDEN_BITS) - 1) * (members - 1) >> _GOLDEN_BITS)
        taken = b.call("drain", team, member, (owner < members).select(owner, owner - members), result=S64)
        return [visit + 1, taken.eq(0).select(fruitless + 1, 0)]

    b.while_([b.word(0), b.word(0)], lambda state: state[1] < patience, steal)
    b.finish()


def _emit_worker(b: SystemBuilder) -> None:
    """(slot): a worker thread's whole life."""
    (slot,) = b.words
    team, member = b.load(slot + _TEAM), b.load(slot + _MEMBER)

    def has_work() -> Value:
        first, end, _ = _unpack(b.load(slot + _SHARE, SEQUENTIAL))
        return first < end

    def serve(_: list[Value]) -> list[Value]:
        _wait(b, slot, has_work)
        b.prefetch(b.load(slot + _ARGUMENTS))
        b.call("work", team, member, _unpack(b.load(slot + _SHARE))[2])
        return []

    b.while_([], lambda _: b.constant(True, PRED), serve)
    b.finish(b.word(0).raw)


# The caller's side


def _emit_start_members(b: SystemBuilder, worker: SystemBuilder) -> None:
    """(team, members): start the threads that a team lacks. If one fails to start, the others take its share."""
    team, members = b.words
    attributes, blocked, previous = (b.local(_OPAQUE_WORDS) for _ in range(3))
    b.call("pthread_attr_init", attributes)
    b.call("pthread_attr_setstacksize", attributes, STACK_BYTES)
    # Workers inherit this mask, so that Ctrl-C and the like interrupt the program's own threads.
    b.call("sigfillset", blocked)
    for fault in b.system.faults:
        b.call("sigdelset", blocked, fault)
    b.call("pthread_sigmask", b.system.sig_block, blocked, previous)
    with b.count(b.load(team + _STARTED), members) as member:
        slot = _slot(team, member)
        b.store(slot + _TEAM, team)
        b.store(slot + _MEMBER, member)
        b.call("pthread_mutex_init", slot + _MUTEX, 0)
        b.call("pthread_cond_init", slot + _CONDITION, 0)
        with b.when(member.ne(0)):
            b.call("pthread_create", b.local(), attributes, b.function_address(worker), slot, result=S32)
    b.call("pthread_sigmask", b.system.sig_setmask, previous, 0)
    b.call("pthread_attr_destroy", attributes)
    b.store(team + _STARTED, members)
    b.finish()


def _emit_borrow_team(b: SystemBuilder) -> None:
    """(threads) -> a free team, or zero. Teams beyond the first serve only while there are CPUs for them."""
    (threads,) = b.words
    pool = b.load(_pool_word(b), ACQUIRE)
    cpus = b.load(pool + _CPUS)

    def may_try(state: list[Value]) -> Value:
        number, found = state
        return found.eq(0) & (number.eq(0) | (number < TEAMS) & ((number + 1) * threads <= cpus))

    def try_team(state: list[Value]) -> list[Value]:
        team = pool + _FIRST_TEAM + state[0] * _TEAM_BYTES
        return [state[0] + 1, b.compare_and_swap(team + _BORROWED, 0, 1).select(team, 0)]

    b.finish(b.while_([b.word(0), b.word(0)], may_try, try_team)[1].raw)


def _emit_fork_join(b: SystemBuilder) -> None:
    """(task, arguments, count, threads), with fewer than 2**24 tasks."""
    task, arguments, count, threads = b.words
    threads = threads.min(MAX_THREADS).max(1)

    def run_alone(state: list[Value]) -> list[Value]:
        """While other calls hold every team, make headway and ask again after each task."""
        _run_task(b, task, arguments, state[0])
        return [state[0] + 1, b.call("borrow_team", threads, result=S64)]

    initial = [b.word(0), b.call("borrow_team", threads, result=S64)]
    start, team = b.while_(initial, lambda state: state[1].eq(0) & (state[0] < count), run_alone)
    with b.when(team.ne(0)):
        members, root = threads.min(count - start), _slot(team, 0)
        with b.when(b.load(team + _STARTED) < members):
            b.call("start_members", team, members)
        with b.when(members > 0):
            for field, value in zip(_JOB, (task, arguments, b.get_float_mode(), start, count - start), strict=True):
                b.store(root + field, value)
            b.call("deal", team, 0, members, root)
            b.call("work", team, 0, members)

        def finished() -> Value:
            return b.load(root + _PENDING, SEQUENTIAL).eq(0)

        def wait(_: list[Value]) -> list[Value]:
            _wait(b, root, finished)
            return []

        b.while_([], lambda _: ~finished(), wait)
        b.store(team + _BORROWED, 0, RELEASE)
    b.finish()
