"""DLPack's constants and structs, as dlpack.h declares them, and the capsules that carry them."""

import ctypes

MAJOR_VERSION = 1
CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13  # DLDeviceType
UNSIGNED, E2M1 = 1, 17  # DLDataTypeCode
READ_ONLY_OR_COPIED = 0b11  # two bits of VersionedTensor.flags
VERSIONED_CAPSULE = b"dltensor_versioned"


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


class ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("older", ctypes.c_void_p),
        ("managed_tensor_functions", ctypes.c_void_p * 3),
        # Takes (object, Tensor*) and fills the struct, with no ownership passed. It raises if it
        # fails, so its status need not be read.
        ("describe", ctypes.PYFUNCTYPE(None)),
    )


capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
