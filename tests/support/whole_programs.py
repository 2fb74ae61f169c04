"""Whole programs as they would be written for no compiler. Each takes one array, and gives a number."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp

# Molecular dynamics, with a dict of cells


class Atom:
    def __init__(self, position):
        self.position = np.array(position)
        self.velocity = np.zeros(2)
        self.force = np.zeros(2)


def neighbouring_pairs(atoms, cutoff):
    cells = defaultdict(list)
    for atom in atoms:
        cells[tuple(int(c // cutoff) for c in atom.position)].append(atom)
    for (i, j), members in cells.items():
        yield from itertools.combinations(members, 2)
        for di, dj in [(1, 0), (-1, 1), (0, 1), (1, 1)]:
            for other in cells.get((i + di, j + dj), []):
                for atom in members:
                    yield atom, other


def molecular_dynamics(x, cutoff=2.5, dt=0.004):
    atoms = [Atom((1.2 * (k % 6) + 0.1 * x[k], 1.2 * (k // 6) + 0.1 * x[-k])) for k in range(len(x))]
    for _ in range(10):
        for atom in atoms:
            atom.force = np.zeros(2)
        for a, b in neighbouring_pairs(atoms, cutoff):
            d = a.position - b.position
            r2 = d @ d
            if r2 < cutoff**2:
                push = 24 * (2 / r2**7 - 1 / r2**4) * d
                a.force += push
                b.force -= push
        for atom in atoms:
            atom.velocity += dt * atom.force
            atom.position += dt * atom.velocity
    return sum(0.5 * atom.velocity @ atom.velocity for atom in atoms)


# Connectionist temporal classification


def ctc_loss(x, labels=(1, 2, 2), blank=0):
    logits = x.reshape(-1, 3)
    log_probs = logits - logsumexp(logits, axis=1, keepdims=True)
    path = [blank]
    for label in labels:
        path += [label, blank]
    alpha = [-1e30] * len(path)
    alpha[0], alpha[1] = log_probs[0, path[0]], log_probs[0, path[1]]
    for frame in log_probs[1:]:
        previous, alpha = alpha, []
        for s, symbol in enumerate(path):
            options = previous[max(s - 1, 0) : s + 1]
            if s > 1 and symbol != blank and symbol != path[s - 2]:
                options.append(previous[s - 2])
            top = max(options)
            alpha.append(top + math.log(sum(math.exp(v - top) for v in options)) + frame[symbol])
    return -np.logaddexp(alpha[-1], alpha[-2])


# A river basin


class Store:
    def __init__(self, rate):
        self.rate = rate
        self.level = 0.0

    def release(self):
        return self.rate * self.level

    def step(self, inflow):
        self.level += inflow
        out = min(self.release(), self.level)
        self.level -= out
        return out


class Soil(Store):
    def __init__(self, rate, capacity):
        super().__init__(rate)
        self.capacity = capacity

    @property
    def wetness(self):
        return self.level / self.capacity

    def release(self):
        return super().release() * self.wetness + max(self.level - self.capacity, 0)


class Channel:
    def __init__(self, delay):
        self.water = deque([0.0] * delay)

    def step(self, inflow):
        self.water.append(inflow)
        return self.water.popleft()


def river_basin(x):
    rates = {"soil": 0.2 + x[0] / 10, "ground": 0.1 + x[1] / 20}
    stages = [Soil(rates["soil"], 3.0), Store(rates["ground"]), Channel(3)]
    flows, peak = [], None
    for day in range(200):
        flow = max(0.0, 4 * x[day % len(x)] - 1)
        for stage in stages:
            flow = stage.step(flow)
        flows.append(flow)
        if peak is None or flow > peak[1]:
            peak = day, flow
    return np.std(flows) + peak[1] / peak[0]


# A* over a rough field


def route(x, size=12):
    def cost(cell):
        return 1 + x[(5 * cell[0] + 7 * cell[1]) % len(x)] ** 2

    def steps(cell):
        i, j = cell
        return [
            (a, b)
            for a, b in ((i + 1, j), (i - 1, j), (i, j + 1), (i, j - 1))
            if 0 <= a < size and 0 <= b < size
        ]

    start, goal = (0, 0), (size - 1, size - 1)
    best, came_from, closed, frontier = {start: 0.0}, {}, set(), [(0.0, start)]
    while frontier:
        _, cell = heapq.heappop(frontier)
        if cell == goal:
            break
        if cell in closed:
            continue
        closed.add(cell)
        for other in steps(cell):
            length = best[cell] + cost(other)
            if length < best.get(other, math.inf):
                best[other], came_from[other] = length, cell
                heapq.heappush(
                    frontier, (length + sum(abs(g - c) for g, c in zip(goal, other, strict=True)), other)
                )
    path = [goal]
    while path[-1] in came_from:
        path.append(came_from[path[-1]])
    return best[goal] + sum(map(cost, reversed(path))) / len(path)


# A queue with two servers, by discrete events


@dataclass
class Customer:
    arrival: float
    work: float
    wait: float = 0.0


@dataclass(order=True)
class Event:
    time: float
    is_arrival: bool = field(compare=False)
    customer: Customer = field(compare=False)


class Shop:
    def __init__(self, servers):
        self.idle, self.line, self.events, self.served = servers, deque(), [], []

    def schedule(self, *args):
        heapq.heappush(self.events, Event(*args))

    def run(self):
        while self.events:
            event = heapq.heappop(self.events)
            if event.is_arrival:
                self.line.append(event.customer)
            else:
                self.idle += 1
                self.served.append(event.customer)
            while self.idle and self.line:
                customer = self.line.popleft()
                customer.wait = event.time - customer.arrival
                self.idle -= 1
                self.schedule(event.time + customer.work, False, customer)


def waiting_time(x):
    shop = Shop(servers=2)
    for arrival, work in zip(itertools.accumulate(x), x[::-1], strict=False):
        shop.schedule(arrival, True, Customer(arrival, 2.2 * work))
    shop.run()
    waits = sorted(customer.wait for customer in shop.served)
    return sum(waits) / len(waits) + waits[-2]


# A regression tree


class Tree:
    def __init__(self, samples, depth):
        self.mean = sum(y for _, y in samples) / len(samples)
        self.threshold, self.left, self.right = None, None, None
        if depth > 0 and len(samples) > 3:
            samples = sorted(samples)
            k = min(range(1, len(samples)), key=lambda k: spread(samples[:k]) + spread(samples[k:]))
            self.threshold = (samples[k - 1][0] + samples[k][0]) / 2
            self.left, self.right = Tree(samples[:k], depth - 1), Tree(samples[k:], depth - 1)

    def __call__(self, feature):
        if self.threshold is None:
            return self.mean
        return (self.left if feature < self.threshold else self.right)(feature)


def spread(samples):
    mean = sum(y for _, y in samples) / len(samples)
    return sum((y - mean) ** 2 for _, y in samples)


def regression_tree(x):
    samples = [(v, math.sin(6 * v) + w / 5) for v, w in zip(x, np.roll(x, 1), strict=True)]
    tree = Tree(samples, depth=6)
    return sum((tree(v + 0.01) - y) ** 2 for v, y in samples)


PROGRAMS = [molecular_dynamics, ctc_loss, river_basin, route, waiting_time, regression_tree]
X = np.random.default_rng(0).uniform(0, 1, 30)
