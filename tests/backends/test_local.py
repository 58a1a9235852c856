"""The chat model of local weights."""

from dtjax.backends.chat_model import Request
from dtjax.backends.local import LocalModel
from dtjax.chat.sample import Sample
from dtjax.defense.defense import Defense


def test_a_foreseen_reply_is_the_same_and_costs_nothing_when_it_is_asked_for(tiny_target):
    def following(reply):
        return Request(Sample.of_task("Repeat this.", reply.text), max_tokens=5)

    def fresh_model():
        return LocalModel(tiny_target.model, Defense(tiny_target.builder))

    model = fresh_model()
    tasks = [Sample.of_task("Name a colour.", text) for text in ("Sky.", "Green grass.")]
    replies = model.generate([Request(task, max_tokens=5, foresee=following) for task in tasks])
    assert replies == fresh_model().generate([Request(task, max_tokens=5) for task in tasks])

    computed = tiny_target.model.engine.tokens_computed
    later = model.generate(list(map(following, replies)))
    assert tiny_target.model.engine.tokens_computed == computed
    assert later == fresh_model().generate(list(map(following, replies)))
