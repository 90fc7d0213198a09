"""E2B's Python SDK for the code interpreter, unchanged. interpreter.test.js runs this against its cluster."""

import asyncio

from e2b import NotFoundException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox
from e2b_code_interpreter.charts import BarChart

CHART = 'import matplotlib.pyplot as plt; plt.bar(["a", "b"], [1, 2]); plt.title("Sales"); plt.show()'


def raises(expected, call):
    try:
        call()
    except expected:
        return True
    return False


async def use_async(sandbox_id):
    sandbox = await AsyncSandbox.connect(sandbox_id)
    lines = []
    await sandbox.run_code("print(total, chr(0x2028))", on_stdout=lambda message: lines.append(message.line))
    assert "".join(lines) == "41 \u2028\n", lines


with Sandbox.create(timeout=3600, envs={"A": "of the sandbox"}) as sandbox:
    assert sandbox.run_code("total = 41; total + 1").text == "42"
    assert sandbox.run_code("process.env.A", language="js").text == "of the sandbox"
    assert sandbox.run_code("echo $A", language="bash", envs={"A": "of the run"}).logs.stdout == ["of the run\n"]
    assert sandbox.run_code("1 / 0").error.name == "ZeroDivisionError"
    assert sandbox.run_code('import pandas; pandas.DataFrame({"a": [1, 2]})').results[0].data == {"a": [1, 2]}

    chart = sandbox.run_code(CHART).results[0].chart
    assert isinstance(chart, BarChart)
    assert (chart.title, [(bar.label, bar.value) for bar in chart.elements]) == ("Sales", [("a", 1), ("b", 2)])

    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("total", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    assert raises(NotFoundException, lambda: sandbox.run_code("1", context=context))

    assert raises(TimeoutException, lambda: sandbox.run_code("import time; time.sleep(3000)", timeout=3))
    asyncio.run(use_async(sandbox.sandbox_id))

    [child] = sandbox.fork()
    assert child.run_code("total += 1; total").text == "42"
    assert sandbox.run_code("total").text == "41"
