"""A network that drops, repeats, delays and so reorders frames, and that partitions."""

import heapq
import zlib
from collections import defaultdict
from itertools import count

BROKER = b"broker"
LONGEST_DELAY_S = 6.0


class Network:
    def __init__(self, world):
        self._world, self._random = world, world.random
        self.drop, self.repeat, self.delay = (self._random.choice([0, 0, 0.01, 0.04, 0.1]) for _ in range(3))
        self.checksum = 0  # of every frame that was sent
        self._in_flight = defaultdict(list)
        self._cut_until = {}
        self._order = count()

    def send(self, sender, receiver, frame):
        self.checksum = zlib.crc32(frame, self.checksum)
        now, chance = self._world.now, self._random.random
        if self._cut_until.get((sender, receiver), 0) > now or chance() < self.drop:
            return
        self._carry(sender, receiver, frame, late=chance() < self.delay)
        if chance() < self.repeat:
            self._carry(sender, receiver, frame, late=chance() < 0.7)

    def _carry(self, sender, receiver, frame, late):
        due = self._world.now + (LONGEST_DELAY_S * self._random.random() ** 2 if late else 0)
        heapq.heappush(self._in_flight[receiver], (due, next(self._order), sender, frame))

    def arrivals(self, receiver):
        frames = self._in_flight[receiver]
        while frames and frames[0][0] <= self._world.now:
            yield heapq.heappop(frames)[2:]

    def partition(self, a, b, duration_s):
        """In one direction or in both."""
        for way in self._random.choice([[(a, b)], [(b, a)], [(a, b), (b, a)]]):
            self._cut_until[way] = self._world.now + duration_s

    def lose(self, receiver, sender=None):
        """A connection has broken, with whatever was on its way."""
        self._in_flight[receiver] = sorted(f for f in self._in_flight[receiver] if sender not in (None, f[2]))

    def heal(self):
        self.drop = self.repeat = self.delay = 0
        self._cut_until.clear()
