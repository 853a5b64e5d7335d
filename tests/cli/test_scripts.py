"""A script under `amp record` or `amp emulate` behaves as under python, and its recording survives any ending."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy
import pytest

RUN = (
    'import numpy, onnxruntime\nonnxruntime.InferenceSession("model.onnx").run(None, {"x": numpy.ones((2, 64), "f")})\n'
)
SURROUNDINGS = """
import sys
print(sorted(name for name in sys.modules if name not in ("sitecustomize", "__future__")))
import atexit, os, pickle, signal
print(sys.argv, sys.path, __file__, __spec__ and __spec__.name, sorted(os.environ), os.environ["PYTHONPATH"])
print(sys.modules["__main__"].__dict__ is globals(), [signal.getsignal(number) for number in range(1, 32)])
import secrets
{run}
import amp, onnx
print(secrets.MINE, amp.MINE, onnx.MINE, sys.path, len(sys.meta_path), sys.modules["sitecustomize"].MINE)
class Job: pass
atexit.register(lambda: print(len(pickle.dumps(Job()))))
os.chdir("/")
open(__file__)
1 / 0
"""


@pytest.mark.parametrize("program", [["app/main.py"], ["-m", "main"]])
def test_the_script_cannot_tell(cli, monkeypatch, program):
    home = Path("app" if len(program) == 1 else "")
    for path in (home / "secrets.py", home / "amp.py", home / "onnx.py", Path("site/sitecustomize.py")):
        path.parent.mkdir(exist_ok=True)
        path.write_text("MINE = __name__")
    (home / "main.py").write_text(SURROUNDINGS.format(run=RUN))
    monkeypatch.setenv("PYTHONPATH", "site")
    command = [*program, "-o=x", "--help"]
    plain = subprocess.run([sys.executable, *command], env=os.environ, capture_output=True, text=True)
    ran = cli("record", "-o=out", *command)
    assert plain.stderr.endswith("ZeroDivisionError: division by zero\n")
    assert ran.out.split() == plain.stdout.split()
    assert ran.code == 1
    assert ran.err.startswith(f"{plain.stderr}amp: out/model: kept 1 of 1 calls\namp: the samples hold the data")


@pytest.mark.parametrize(
    ("ending", "code"), [("os._exit(5)", 5), (f"os.kill(os.getpid(), {signal.SIGKILL})", 128 + signal.SIGKILL)]
)
def test_a_script_that_ends_abruptly_keeps_its_exit_code_and_its_samples(cli, ending, code):
    Path("app.py").write_text(f"{RUN}import os\n{ending}")
    assert (cli("record", "app.py").code, Path("samples/model/0.npz").exists()) == (code, True)


def test_the_calls_of_child_processes_are_recorded_and_counted(cli):
    Path("app.py").write_text(
        "import multiprocessing, numpy, onnxruntime\n"
        "def work(first):\n"
        "    session = onnxruntime.InferenceSession('model.onnx')\n"
        "    for number in range(first, first + 50):\n"
        "        session.run(None, {'x': numpy.full((2, 64), number, 'f')})\n"
        "if __name__ == '__main__':\n"
        "    work(0)\n"
        "    for way, first in (('fork', 50), ('spawn', 100)):\n"
        "        with multiprocessing.get_context(way).Pool(1) as pool:\n"
        "            pool.map(work, [first])\n"
    )
    assert "samples/model: kept 16 of 150 calls" in cli("record", "app.py").err
    kept = [numpy.load(path)["x"][0, 0] for path in Path("samples/model").glob("*.npz")]
    assert (min(kept), max(kept)) == (0, 149)


def test_a_recording_that_cannot_be_written_is_an_error(cli):
    Path("app.py").write_text(f"{RUN}import os\nos.rmdir('samples')\nopen('samples', 'w')")
    ran = cli("record", "app.py")
    assert (ran.code, "samples: cannot write" in ran.err) == (2, True)


def test_a_missing_script_and_one_that_runs_no_model(cli):
    Path("idle.py").touch()
    for name, message in (("absent.py", "no such script"), ("idle.py", "nothing was recorded")):
        ran = cli("record", name)
        assert (ran.code, message in ran.err) == (2, True)


@contextmanager
def started(command, script):
    """amp in a process group of its own, as a shell starts it."""

    def as_in_a_terminal():  # a shell's background jobs inherit ignored signals
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    Path("app.py").write_text(script)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    arguments = [sys.executable, "-m", "amp", command, "app.py"]
    with subprocess.Popen(arguments, process_group=0, preexec_fn=as_in_a_terminal, **pipes) as process:
        try:
            assert process.stdout.readline() == "up\n"
            yield process
        finally:
            process.kill()


# A handler may interrupt a print, and one that comes due just before a blocking read would wait for its end.
ECHO = r"""
import os, select, signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, frame: os.write(1, b"%d\n" % number))
os.write(1, b"up\n")
while not select.select([sys.stdin], [], [], 0.05)[0]:
    pass
sys.exit(4)
"""


def test_each_signal_arrives_once_and_the_script_decides_when_it_ends(folder):
    """A second Ctrl-C would come before the signal that follows it, which only amp can pass on."""
    with started("emulate", ECHO) as process:
        for send, number in (
            (os.killpg, signal.SIGINT),
            (os.kill, signal.SIGUSR1),
            (os.kill, signal.SIGINT),
            (os.killpg, signal.SIGTERM),
            (os.kill, signal.SIGUSR2),
        ):
            send(process.pid, number)
            assert int(process.stdout.readline()) == number
        assert (process.communicate()[0], process.returncode) == ("", 4)


@pytest.mark.parametrize(
    ("send", "number", "code"), [(os.kill, signal.SIGTERM, 130), (os.killpg, signal.SIGQUIT, 128 + signal.SIGQUIT)]
)
def test_a_server_that_is_stopped_keeps_its_samples(folder, send, number, code):
    with started("record", f"{RUN}print('up', flush=True)\ninput()") as process:
        send(process.pid, number)
        assert (process.wait(60), Path("samples/model/0.npz").exists()) == (code, True)


def test_at_a_terminal_the_script_reads_the_keys_and_gets_ctrl_c_once(folder):
    Path("app.py").write_text(
        "import signal, time\ngot = []\nsignal.signal(signal.SIGINT, lambda *_: got.append(1))\n"
        "print('up')\nword = input()\ntime.sleep(0.5)\nprint('got', len(got), word)"
    )
    keys, terminal = os.openpty()
    arguments = [sys.executable, "-m", "amp", "emulate", "app.py"]
    with subprocess.Popen(arguments, preexec_fn=lambda: os.login_tty(terminal)), os.fdopen(keys, "r+b", 0) as screen:
        assert screen.readline() == b"up\r\n"
        screen.write(b"\x03word\n")
        assert next(line for line in screen if b"got" in line) == b"got 1 word\r\n"
        assert b"nothing was emulated" in screen.readline()
    os.close(terminal)


def test_the_script_does_not_outlive_amp(folder):
    with started("emulate", "import time\nprint('up', flush=True)\ntime.sleep(60)\nprint('still here')") as process:
        process.kill()
        assert process.stdout.read() == ""
