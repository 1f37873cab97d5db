"""The bodies of the Open Inference Protocol, and the selection and encoding of output tensors."""

from collections.abc import Sequence

import msgspec

from clickodds.errors import InputError, TooLargeError
from clickodds.inference.batches import ModelOutputs
from clickodds.inference.onnx_session import PROBABILITY_OUTPUT
from clickodds.schema.log_columns import get_probability_columns
from clickodds.schema.responses import Probability
from clickodds_service.codecs.array_limits import has_long_array
from clickodds_service.codecs.columns import MAX_COLUMNS
from clickodds_service.codecs.probabilities import encode_probabilities
from clickodds_service.codecs.responses import HttpResponse, build_json_response, decode_json
from clickodds_service.codecs.tensors import Datatype, InputTensor, TensorParameters

JSON_LENGTH_HEADER = "inference-header-content-length"
BINARY_MEDIA_TYPE = "application/octet-stream"


class OutputOptions(msgspec.Struct, gc=False):
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0


class RequestedOutput(msgspec.Struct, gc=False):
    name: str
    parameters: OutputOptions | None = None


class InferRequest(msgspec.Struct, gc=False):
    inputs: list[InputTensor]
    id: str | None = None
    outputs: list[RequestedOutput] | None = None
    parameters: OutputOptions | None = None


class OutputTensor(msgspec.Struct, gc=False, omit_defaults=True):
    name: str
    datatype: Datatype
    shape: list[int]
    data: list[Probability] | None = None
    parameters: TensorParameters | None = None


class InferResponse(msgspec.Struct, gc=False, kw_only=True, omit_defaults=True):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[OutputTensor]


_decoder = msgspec.json.Decoder(InferRequest)


def decode_infer_request(header: bytes) -> InferRequest:
    # Each input and output is an object, so counting braces spares an ordinary body the scan.
    if header.count(b"{") > MAX_COLUMNS and has_long_array(header, MAX_COLUMNS, max_depth=2):
        raise TooLargeError(f"the request exceeds the limit of {MAX_COLUMNS} columns")
    return decode_json(_decoder, header)


def get_requested_labels(request: InferRequest) -> list[str]:
    """Return the LABEL of each requested output that is named probability_LABEL."""
    prefix = f"{PROBABILITY_OUTPUT}_"
    names = (output.name for output in request.outputs or ())
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def select_outputs(request: InferRequest, labels: Sequence[str]) -> dict[str, bool]:
    """Map each requested output (default: all) to whether it is sent as binary data."""
    names = get_probability_columns(labels)
    is_binary = bool(request.parameters and request.parameters.binary_data_output)
    selected = {}
    for output in request.outputs or ():
        options = output.parameters or OutputOptions()
        if output.name not in names or options.classification:
            subject = "the outputs are" if len(names) > 1 else "the only output is"
            message = f"{subject} {', '.join(map(repr, names))}, without classification"
            raise InputError(message, field="outputs")
        selected[output.name] = is_binary if options.binary_data is None else options.binary_data
    return selected or dict.fromkeys(names, is_binary)


def encode_infer_response(
    response: InferResponse,
    outputs: ModelOutputs,
    labels: Sequence[str],
    is_binary_by_output: dict[str, bool],
) -> HttpResponse:
    """Append the selected output tensors to `response`, and encode the result."""
    arrays, json_values, payloads = outputs.to_columns(labels), {}, []
    if not all(is_binary_by_output.values()):
        probabilities, targets = encode_probabilities(outputs, labels)
        json_values = dict(zip(arrays, [probabilities, *(targets or {}).values()], strict=True))
    for name, is_binary in is_binary_by_output.items():
        response.outputs.append(output := OutputTensor(name, "FP32", [len(outputs)]))
        if is_binary:
            output.parameters = TensorParameters(binary_data_size=arrays[name].nbytes)
            payloads.append(arrays[name].astype("<f4", copy=False).tobytes())
        else:
            output.data = json_values[name]
    if not payloads:
        return build_json_response(response)
    json_header = msgspec.json.encode(response)
    headers = (("content-type", BINARY_MEDIA_TYPE), (JSON_LENGTH_HEADER, str(len(json_header))))
    return HttpResponse(200, b"".join([json_header, *payloads]), headers)
