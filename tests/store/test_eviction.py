from dask_gpusetup.spill.eviction import EvictionOrder


class Plans:
    def __init__(self, uses, inputs=()):
        self.uses, self.inputs = uses, frozenset(inputs)

    def running(self):
        return self.inputs

    def in_use(self, key):
        return key in self.inputs

    def next_use(self, key):
        return self.uses.get(key)


def order_of(plans, keys):
    order = EvictionOrder(plans)
    for key in keys:
        order.touch(key)
    return order


def test_unwanted_keys_go_first_then_those_needed_last():
    order = order_of(Plans({"a": (0, 1), "b": (0, 9), "e": (0, 5)}), "abcdec")
    assert list(iter(order.pop, None)) == list("dcbea")


def test_a_key_whose_use_comes_nearer_is_ranked_again():
    plans = Plans({"a": (1,), "b": (2,), "c": (3,)})
    order = order_of(plans, "abc")
    assert order.pop() == "c"
    plans.uses["b"] = (0,)
    assert list(iter(order.pop, None)) == list("ab")


def test_inputs_of_running_tasks_wait_until_those_end():
    plans = Plans({}, inputs="a")
    order = order_of(plans, "abc")
    order.discard("c")
    assert list(iter(order.pop, None)) == ["b"]
    plans.inputs = frozenset()
    assert list(iter(order.pop, None)) == ["a"]
