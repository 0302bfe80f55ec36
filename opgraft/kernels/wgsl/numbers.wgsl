// Two words hold a quad of 16-bit values, and four hold one of fp32.
@group(0) @binding(0) var<storage, read> operands: array<vec2u>;
@group(0) @binding(1) var<storage, read_write> results: array<vec2u>;

// By its bits, since a driver may assume that no float is a NaN.
fn is_nan(x: vec4f) -> vec4<bool> {
  return (bitcast<vec4u>(x) & vec4u(0x7fffffff)) > vec4u(0x7f800000);
}

// To nearest, with ties to even. A driver's own conversion may truncate.
fn narrow_bf16(x: vec4f) -> vec2u {
  let bits = bitcast<vec4u>(x);
  let rounded = (bits + 0x7fff + ((bits >> vec4u(16)) & vec4u(1))) >> vec4u(16);
  let halves = select(rounded, vec4u(0x7fc0), is_nan(x));
  return halves.xz | (halves.yw << vec2u(16));
}

fn narrow_fp16(x: vec4f) -> vec2u {
  let bits = bitcast<vec4u>(x);
  let size = bits & vec4u(0x7fffffff);
  let normal = (size - 0x38000000 + 0xfff + ((size >> vec4u(13)) & vec4u(1))) >> vec4u(13);
  let subnormal = vec4u(round(abs(x) * 16777216.0));
  let rounded = select(min(normal, vec4u(0x7c00)), subnormal, size < vec4u(0x38800000));
  let halves = select(rounded, vec4u(0x7e00), is_nan(x)) | ((bits >> vec4u(16)) & vec4u(0x8000));
  return halves.xz | (halves.yw << vec2u(16));
}

fn widen_bf16(words: vec2u) -> vec4f {
  return bitcast<vec4f>((words.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000));
}

fn widen_fp16(words: vec2u) -> vec4f {
  return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn round_bf16(x: vec4f) -> vec4f { return widen_bf16(narrow_bf16(x)); }
fn round_fp16(x: vec4f) -> vec4f { return widen_fp16(narrow_fp16(x)); }
fn round_fp32(x: vec4f) -> vec4f { return x; }

fn read_bf16(start: u32, index: u32) -> vec4f { return widen_bf16(operands[start + index]); }
fn read_fp16(start: u32, index: u32) -> vec4f { return widen_fp16(operands[start + index]); }

fn read_fp32(start: u32, index: u32) -> vec4f {
  return bitcast<vec4f>(vec4u(operands[start + 2 * index], operands[start + 2 * index + 1]));
}

fn write_bf16(start: u32, index: u32, x: vec4f) { results[start + index] = narrow_bf16(x); }
fn write_fp16(start: u32, index: u32, x: vec4f) { results[start + index] = narrow_fp16(x); }

fn write_fp32(start: u32, index: u32, x: vec4f) {
  results[start + 2 * index] = bitcast<vec2u>(x.xy);
  results[start + 2 * index + 1] = bitcast<vec2u>(x.zw);
}
