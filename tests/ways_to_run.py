"""Each way in which an application may run a session of `graphs.mlp` on X."""

import threading

import numpy as np
from onnxruntime import OrtValue

X = np.random.default_rng(0).standard_normal((2, 64)).astype(np.float32)


def through_ort_values(session):
    return session.run_with_ort_values(["y"], {"x": OrtValue.ortvalue_from_numpy(X)})[0].numpy()


def through_a_callback(session):
    done, results = threading.Event(), []

    def finished(outputs, user_data, error):
        results.extend(outputs)
        done.set()

    session.run_async(["y"], {"x": X}, finished, None)
    assert done.wait(60)
    return results[0]


def bound_by(bind):
    def call(session):
        binding = session.io_binding()
        bind(binding)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    return call


WAYS = {
    "run": lambda session: session.run(None, {"x": X})[0],
    "keywords": lambda session: session.run(input_feed={"x": X}, output_names=["y"])[0],
    "lists": lambda session: session.run(None, {"x": X.tolist()})[0],
    "run with an OrtValue": lambda session: session.run(None, {"x": OrtValue.ortvalue_from_numpy(X)})[0],
    "run_with_ort_values": through_ort_values,
    "run_async": through_a_callback,
    "bind_cpu_input": bound_by(lambda binding: binding.bind_cpu_input("x", X)),
    "bind_ortvalue_input": bound_by(lambda binding: binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(X))),
    "bind_input": bound_by(lambda binding: binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)),
}
