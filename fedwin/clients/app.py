"""The ClientApp, the same on every runtime."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedwin.clients import evaluation, training_site, unseen_site
from fedwin.clients.gate import answer

app = ClientApp()


@app.query("describe")
def describe(message: Message, context: Context) -> Message:
    return answer(message, context, training_site.describe)


@app.query("calibrate")
def calibrate(message: Message, context: Context) -> Message:
    return answer(message, context, training_site.calibrate)


@app.train()
def train(message: Message, context: Context) -> Message:
    return answer(message, context, training_site.train)


@app.evaluate()
def validate(message: Message, context: Context) -> Message:
    return answer(message, context, evaluation.validate)


@app.evaluate("tune")
def tune(message: Message, context: Context) -> Message:
    return answer(message, context, evaluation.tune)


@app.evaluate("score")
def score(message: Message, context: Context) -> Message:
    return answer(message, context, unseen_site.score)
