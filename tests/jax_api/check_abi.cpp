// Compiles only if our declarations of XLA's foreign function interface are XLA's own.
#include <xla/ffi/api/c_api.h>

#include "bindings/xla_abi.h"

namespace ours = fastrnn::xla;

#define SAME(Ours, field, Theirs, their_field)                                  \
  static_assert(offsetof(ours::Ours, field) == offsetof(Theirs, their_field) && \
                sizeof(ours::Ours{}.field) == sizeof(Theirs{}.their_field))

SAME(MetadataExtension, base.kind, XLA_FFI_Metadata_Extension, extension_base.type);
SAME(Version, major, XLA_FFI_Api_Version, major_version);
SAME(Version, minor, XLA_FFI_Api_Version, minor_version);
SAME(Metadata, version, XLA_FFI_Metadata, api_version);
SAME(Metadata, traits, XLA_FFI_Metadata, traits);
SAME(MetadataExtension, metadata, XLA_FFI_Metadata_Extension, metadata);
SAME(Buffer, type, XLA_FFI_Buffer, dtype);
SAME(Buffer, data, XLA_FFI_Buffer, data);
SAME(Buffer, rank, XLA_FFI_Buffer, rank);
SAME(Buffer, sizes, XLA_FFI_Buffer, dims);
SAME(Text, data, XLA_FFI_ByteSpan, ptr);
SAME(Text, size, XLA_FFI_ByteSpan, len);
SAME(Buffers, count, XLA_FFI_Args, size);
SAME(Buffers, kinds, XLA_FFI_Args, types);
SAME(Buffers, items, XLA_FFI_Args, args);
SAME(Buffers, count, XLA_FFI_Rets, size);
SAME(Buffers, kinds, XLA_FFI_Rets, types);
SAME(Buffers, items, XLA_FFI_Rets, rets);
SAME(Attributes, count, XLA_FFI_Attrs, size);
SAME(Attributes, kinds, XLA_FFI_Attrs, types);
SAME(Attributes, values, XLA_FFI_Attrs, attrs);
SAME(ErrorArguments, message, XLA_FFI_Error_Create_Args, message);
SAME(ErrorArguments, code, XLA_FFI_Error_Create_Args, errc);
SAME(Api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME(CallFrame, head.extension, XLA_FFI_CallFrame, extension_start);
SAME(CallFrame, api, XLA_FFI_CallFrame, api);
SAME(CallFrame, operands, XLA_FFI_CallFrame, args);
SAME(CallFrame, results, XLA_FFI_CallFrame, rets);
SAME(CallFrame, attributes, XLA_FFI_CallFrame, attrs);

static_assert(sizeof(XLA_FFI_ArgType) == sizeof(int) && sizeof(XLA_FFI_RetType) == sizeof(int) &&
              sizeof(XLA_FFI_AttrType) == sizeof(int));
static_assert(sizeof(ours::Version) >= XLA_FFI_Api_Version_STRUCT_SIZE);
static_assert(sizeof(ours::ErrorArguments) >= XLA_FFI_Error_Create_Args_STRUCT_SIZE);

static_assert(ours::kMajorVersion == XLA_FFI_API_MAJOR && ours::kMinorVersion <= XLA_FFI_API_MINOR);
static_assert(+ours::kBool == +XLA_FFI_DataType_PRED && +ours::kUInt8 == +XLA_FFI_DataType_U8);
static_assert(+ours::kInt32 == +XLA_FFI_DataType_S32 && +ours::kInt64 == +XLA_FFI_DataType_S64);
static_assert(+ours::kFloat32 == +XLA_FFI_DataType_F32 && +ours::kFloat64 == +XLA_FFI_DataType_F64);
static_assert(+ours::kInvalidArgument == +XLA_FFI_Error_Code_INVALID_ARGUMENT);
static_assert(+ours::kResourceExhausted == +XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
static_assert(+ours::kInternal == +XLA_FFI_Error_Code_INTERNAL);
static_assert(ours::kMetadataExtension == XLA_FFI_Extension_Metadata);
static_assert(ours::kBufferKind == XLA_FFI_ArgType_BUFFER);
static_assert(ours::kBufferKind == XLA_FFI_RetType_BUFFER);
static_assert(ours::kStringKind == XLA_FFI_AttrType_STRING);
