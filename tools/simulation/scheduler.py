"""Processes, threads, locks and a clock, all in one real thread. A seeded generator makes every choice."""

import heapq
import itertools
import traceback

from greenlet import GreenletExit, getcurrent, greenlet


class Violation(Exception):
    """An invariant does not hold."""


class Process:
    def __init__(self, role, pid):
        self.role, self.pid, self.alive, self.frozen = role, pid, True, False
        self.struck = False  # A fault has hit it, so the coordinator may declare it dead.
        self.leaves = False  # It has done its work, or has raised an exception.
        self.raises = False  # Its user's code is to raise an exception.
        self.before_pull = None  # A fault that waits for its next pull.
        self.cut_off_until = self.no_memory_until = 0.0  # A worker reaches no server, or a server's memory is full.
        self.backlog, self.sockets = [], []
        self.on_exit = lambda: None
        self.slowness = world.rng.choice((1, 1, 1, 4))

    def __repr__(self):
        return f"{self.role} (pid {self.pid})"

    def start(self, function, *args, delay=0.0):
        """Starts a thread."""
        thread = greenlet(lambda _: world.guarded(function, args), world.hub)
        thread.process, thread.waits = self, 0
        world.threads.append(thread)
        world.after(delay, self, resume, (thread, 0))

    def end(self, crash=False):
        """After a crash, messages that it has sent may never arrive."""
        if self.alive:
            self.alive = False
            for sock in self.sockets:
                sock.lossy = crash
                sock.close()
            self.on_exit()

    def freeze(self, seconds):
        if not self.frozen:
            self.frozen = True
            world.after(seconds, None, self._thaw)

    def _thaw(self, _):
        self.frozen, backlog, self.backlog = False, self.backlog, []
        for action, argument in backlog:
            world.perform(self, action, argument)


class World:
    def reset(self, rng, trace):
        self.rng, self.trace, self.hub = rng, trace, getcurrent()
        self.now, self.events, self.serials = 0.0, [], itertools.count(1)
        self.processes, self.threads, self.listeners = {}, [], {}
        self.process = None  # The one that runs now.
        self.failure, self.finished = None, False
        self.preemption = rng.choice((0, 0, 0.03))  # The chance that a thread pauses before it takes a lock.
        self.messages, self.alarm, self.on_alarm = 0, -1, None  # `on_alarm` follows the message numbered `alarm`.
        self.partitions = {}  # For a pair of processes, the time until which they cannot reach each other.
        self.journal_full_until = 0.0

    def new_process(self, role):
        process = self.processes[len(self.processes) + 1] = Process(role, len(self.processes) + 1)
        return process

    def living(self, role):
        return [each for each in self.processes.values() if each.alive and each.role == role]

    def after(self, delay, process, action, argument=None):
        heapq.heappush(self.events, (self.now + delay, next(self.serials), process, action, argument))

    def log_uniform(self, least, most):
        return least * (most / least) ** self.rng.random()

    def note(self, *words):
        if self.trace:
            print(f"{self.now:9.4f} {self.process or '':}:", *words)

    def perform(self, process, action, argument):
        if process is None or (process.alive and not process.frozen):
            self.process = process
            action(argument)
        elif process.alive:
            process.backlog.append((action, argument))

    def guarded(self, function, args):
        try:
            function(*args)
        except Exception as error:
            self.fail(error)

    def fail(self, error):
        if not self.finished:
            text = str(error) if isinstance(error, Violation) else "".join(traceback.format_exception(error))
            self.failure, self.finished = f"{self.process or 'the scheduler'}: {text}", True

    def run(self, seconds):
        try:
            while not self.finished:
                if not self.events or self.now > seconds:
                    raise Violation(f"a deadlock\n{self._stacks()}")
                self.now, _, process, action, argument = heapq.heappop(self.events)
                self.perform(process, action, argument)
        except Exception as error:
            self.fail(error)
        self.trace = False
        for thread in self.threads:
            thread.throw()

    def _stacks(self):
        lines = []
        for thread in self.threads:
            if thread and thread.process.alive and thread.process.role in ("worker", "driver"):
                names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(thread.gr_frame)]
                lines.append(f"  {thread.process}: {' > '.join(names[-3:0:-1])}")
        return "\n".join(lines)


world = World()


def resume(waiter):
    thread, waits = waiter
    if thread.waits == waits:
        thread.waits += 1
        thread.switch(None)


def block(waiters=None, timeout=None):
    """Pauses this thread, until the timeout or until somebody resumes what it has added to `waiters`."""
    if world.finished:
        raise GreenletExit
    thread = getcurrent()
    if waiters is not None:
        waiters.append((thread, thread.waits))
    if timeout is not None:
        world.after(timeout, thread.process, resume, (thread, thread.waits))
    world.hub.switch()


def wake(waiters):
    while waiters:
        waiter = waiters.pop()
        world.after(world.rng.random() * 3e-4, waiter[0].process, resume, waiter)


def sleep(seconds):
    block(None, seconds)


class Thread:
    def __init__(self, target, args=(), **_):
        self._target, self._args = target, args

    def start(self):
        world.process.start(self._run, delay=world.rng.random() * 1e-3)

    def _run(self):
        getcurrent().thread = self
        self._target(*self._args)


class Lock:
    """It is reentrant."""

    def __init__(self):
        self.owner, self.depth, self.waiters = None, 0, []

    def acquire(self):
        if world.preemption and world.rng.random() < world.preemption and not world.finished:
            sleep(world.log_uniform(1e-4, 1e-2))
        while self.depth and self.owner is not getcurrent():
            block(self.waiters)
        self.owner, self.depth = getcurrent(), self.depth + 1
        return True

    def release(self, *_):
        self.depth -= 1
        if self.waiters and not self.depth:
            wake(self.waiters)

    __enter__, __exit__ = acquire, release


class Condition:
    def __init__(self, lock=None):
        self._lock, self._waiters = lock or Lock(), []

    def __enter__(self):
        return self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()

    def wait(self, timeout=None):
        lock, began = self._lock, world.now
        depth, lock.depth = lock.depth, 1
        lock.release()
        block(self._waiters, timeout)
        is_in_time = timeout is None or world.now < began + timeout
        lock.acquire()
        lock.depth = depth
        return is_in_time

    def wait_for(self, condition, timeout=None):
        deadline = None if timeout is None else world.now + timeout
        while not (result := condition()) and (deadline is None or world.now < deadline - 1e-9):
            self.wait(deadline and deadline - world.now)
        return result

    def notify_all(self):
        wake(self._waiters)
