"""Episodes until highway-env's rule-based driver collides, by jfuzz and by uniform sampling.

In slow traffic, five cars drive by IDM and change lanes by MOBIL, and any may collide.
A scene gives each car's lane, place, speed and
desired speed. It is safe to start from: behind the next car in its lane, each has 5 m, a second of
driving, and the distance in which it can brake to that car's speed. Episodes are the simulator's
real calls, the seed's too. With --quick, cars that drift and never brake stand in for highway-env.
"""

import itertools

import numpy as np

import jfuzz
from benchmarks import common
from jfuzz import domains, objectives, strategies

CARS, LANES, SECONDS, STEP = 5, 3, 4.0, 0.1
LENGTH, LANE, APART = 5.0, 4.0, 3.5  # In metres.
GAP, HEADWAY, BRAKING = 5.0, 1.0, 5.0  # In m, s and m/s². The cars can brake at 6.
DOMAIN = {
    "lane": domains.box(0, LANES - 1),
    "place": domains.box(0.0, 50.0),
    "speed": domains.box(0.0, 10.0),
    "desired": domains.box(1.0, 15.0),
}
SEED = {
    "lane": np.arange(CARS, dtype=np.int32)[None] % LANES,
    "place": np.linspace(0, 50, CARS, dtype=np.float32)[None],
    "speed": np.full((1, CARS), 5, np.float32),
    "desired": np.full((1, CARS), 5, np.float32),
}


def safe_places(lane, place, speed):
    """Moves each car forward until the one behind it is at a safe distance."""
    place = place.astype(float)
    for own in range(LANES):
        queue = [car for car in np.argsort(place, kind="stable") if lane[car] == own]
        for behind, ahead in itertools.pairwise(queue):
            braking = max(speed[behind] ** 2 - speed[ahead] ** 2, 0) / (2 * BRAKING)
            least = place[behind] + LENGTH + GAP + HEADWAY * speed[behind] + braking
            place[ahead] = max(place[ahead], least)
    return place


def nearest(positions):
    """The least distance between the centres of two cars that don't keep to different lanes.

    `positions` has a row for each moment.
    """
    one, other = np.triu_indices(CARS, 1)
    along, across = np.abs(positions[:, one] - positions[:, other]).T
    return float(np.hypot(along, across)[across < APART].min())


def drive(lane, place, speed, desired):
    """How near two cars came, and whether the simulator says that any has crashed."""
    from highway_env.road.road import Road, RoadNetwork
    from highway_env.vehicle.behavior import IDMVehicle

    road = Road(RoadNetwork.straight_road_network(LANES), np_random=np.random.default_rng(0))
    for n, along in enumerate(safe_places(lane, place, speed)):
        position = road.network.get_lane(("0", "1", int(lane[n]))).position(along, 0)
        wishes = {"speed": float(speed[n]), "target_speed": float(desired[n])}
        road.vehicles.append(IDMVehicle(road, position, **wishes))
    positions = []
    for _ in range(round(SECONDS / STEP)):
        road.act()
        road.step(STEP)
        positions.append([car.position.copy() for car in road.vehicles])
        if crashed := any(car.crashed for car in road.vehicles):
            break
    return {"nearest": nearest(np.array(positions)), "crashed": crashed}


def coast(lane, place, speed, desired):
    start = np.stack([safe_places(lane, place, speed), LANE * lane], 1)
    times = np.arange(0, SECONDS, STEP)[:, None]
    positions = start + times[..., None] * np.stack([speed, desired / 50], 1)
    least = nearest(positions)
    return {"nearest": least, "crashed": least < LENGTH}


def is_safe(scene, outcome):
    """Only the simulator's verdict fails. The distance guides."""
    return np.where(outcome["crashed"], 0, outcome["nearest"])


def first_collision(simulate, strategy, key, budget):
    """The episodes that it took, or None; and how many were run until then."""
    crashed = []

    def counted(**scene):
        outcome = simulate(**scene)
        crashed.append(outcome["crashed"])
        return outcome

    options = {"domain": DOMAIN, "objective": objectives.violates(is_safe), "strategy": strategy}
    budgets = {"max_executions": budget, "max_findings": 1}
    result = jfuzz.run(jfuzz.on_host(counted), SEED, key=key, **options, **budgets)
    for finding in result.findings:
        assert simulate(**{name: np.asarray(a) for name, a in finding.input.items()})["crashed"]
    episodes = crashed.index(True) + 1 if result.findings else None
    print(f"{strategy.name}, key {key}: {common.count(episodes)} of {len(crashed)} run", flush=True)
    return episodes, episodes or len(crashed)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--keys", type=int, default=4)
    parser.add_argument("--episodes", type=int, default=500, help="the budget for each key")
    parser.add_argument("--strategies", nargs="+", default=["guided", "uniform"])
    options = parser.parse_args()
    simulate, keys = (coast, 1) if options.quick else (drive, options.keys)
    common.print_machine()
    rows = []
    for name in options.strategies:
        strategy, budget = getattr(strategies, name)(), 100 if options.quick else options.episodes
        found, spent = zip(*(first_collision(simulate, strategy, k, budget) for k in range(keys)))
        hits = sum(n is not None for n in found)
        each = common.count(sum(spent) / hits) if hits else "none"
        rows.append(
            [name, hits, common.count(sum(spent)), each, " ".join(map(common.count, found))]
        )
    header = ["strategy", f"collisions in {keys} keys", "episodes", "per collision", "by key"]
    print()
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
