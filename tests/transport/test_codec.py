"""Several nodes' threads share the codec."""

from tests.processes import PROMPT, script

# The second thread decodes while the first is still working out the type of a field.
RACE = """
import threading, time, msgspec
from collective.transport import codec

def slowly_int():
    begun.set()
    time.sleep(0.05)
    return int

class Inner(msgspec.Struct):
    n: "slowly_int()"

class Outer(codec.Message):
    inner: Inner

def decode():
    found.append(codec.decode(data, Outer).inner.n)

begun, found, data = threading.Event(), [], codec.encode(Outer(Inner(7)))
first = threading.Thread(target=decode)
first.start()
begun.wait()
decode()
first.join()
print(found)
"""


def test_two_threads_may_be_the_first_to_decode_a_type():
    with script(RACE) as child:
        assert (child.stdout.read(), child.wait(PROMPT)) == ("[7, 7]\n", 0)
