import asyncio

from kvtier.actors.scheduler.watchdog import watched


def test_a_step_is_not_hung_while_it_is_excused():
    excuses = [True] * 30

    async def wait():
        step = asyncio.get_running_loop().create_future()
        return await watched(
            step, 0.01, lambda: step.set_result(len(excuses)), lambda: bool(excuses and excuses.pop())
        )

    assert asyncio.run(wait()) == 0
