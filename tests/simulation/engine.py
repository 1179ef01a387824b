"""A fake engine. An answer is its prompt and a serial number, so that two runs of a request can be told apart.

Each sample also has the seed that vLLM would draw it with.
"""

from promptmill.protocol.bodies import Answer, Completion, unpack


class EngineDiedError(Exception):
    def __init__(self, cause):
        self.cause = cause


class Engine:
    def __init__(self, world):
        self._world = world
        self.running = {}  # the prompt of each request, and when it is due
        self.seeds = {}  # of each request's samples
        self.waiting = set()  # the requests that have yet to start
        self.doom = None  # the cause of a death by chance, at the next step

    def add(self, requests):
        for request_id, body in requests:
            duration_s = self._world.slowest_s * self._world.random.random() ** 3
            self.running[request_id] = body.prompt, self._world.now + duration_s
            params = unpack(body.params)
            self.seeds[request_id] = range(params["seed"], params["seed"] + params["n"])
            if self._world.random.random() < 0.5:
                self.waiting.add(request_id)

    def hurry(self, request_ids):
        self.waiting.difference_update(request_ids)

    def started(self):
        return self.running.keys() - self.waiting

    def drop(self, request_ids):
        for request_id in request_ids:
            del self.running[request_id]

    def step(self, now):
        if len(self.running) > self._world.engine_fits:
            raise EngineDiedError("out of memory")
        if self.doom and self.may_die_by_chance():
            raise EngineDiedError(self.doom)
        for request_id, (prompt, due) in list(self.running.items()):
            if due > now:
                continue
            if prompt in self._world.cured:
                prompt += " made good"
            if prompt.endswith("poison"):
                raise EngineDiedError("poisoned")
            del self.running[request_id]
            samples = [
                Completion(text=prompt, token_ids=[next(self._world.serial)], finish_reason="stop", stop_reason=seed)
                for seed in self.seeds.pop(request_id)
            ]
            yield request_id, Answer(outputs=samples, prompt_tokens=1, cached_tokens=0)

    def may_die_by_chance(self):
        """Nothing could tell a row that chance hits twice while it runs alone from a poison one."""
        if len(self.running) == 1:
            ((prompt, _),) = self.running.values()
            if prompt in self._world.hit_alone:
                self.doom = None
                return False
            self._world.hit_alone.add(prompt)
        return True
