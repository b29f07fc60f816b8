; The float16 conversions that LLVM calls where the processor has no instruction. The C library lacks them.

define weak float @__extendhfsf2(half %value) nounwind {
  %narrow = bitcast half %value to i16
  %bits = zext i16 %narrow to i32
  %magnitude = and i32 %bits, 32767
  %shifted = shl i32 %magnitude, 13
  %normal = add i32 %shifted, 939524096 ; The exponent's bias grows by 112.
  %special = or i32 %shifted, 2139095040
  %count = uitofp i32 %magnitude to float
  %tiny = fmul float %count, 0x3E70000000000000 ; 2^-24
  %subnormal = bitcast float %tiny to i32
  %is_special = icmp uge i32 %magnitude, 31744
  %is_subnormal = icmp ult i32 %magnitude, 1024
  %large = select i1 %is_special, i32 %special, i32 %normal
  %unsigned = select i1 %is_subnormal, i32 %subnormal, i32 %large
  %sign_bit = and i32 %bits, 32768
  %sign = shl i32 %sign_bit, 16
  %signed = or i32 %unsigned, %sign
  %result = bitcast i32 %signed to float
  ret float %result
}

define weak half @__truncsfhf2(float %value) nounwind {
  %wide = fpext float %value to double
  %result = call half @__truncdfhf2(double %wide)
  ret half %result
}

define weak half @__truncdfhf2(double %value) nounwind {
  %bits = bitcast double %value to i64
  %magnitude = and i64 %bits, 9223372036854775807
  %absolute = bitcast i64 %magnitude to double
  ; A normal result: drop 42 bits, rounding to even, and lower the exponent's bias by 1008.
  %kept = lshr i64 %magnitude, 42
  %odd = and i64 %kept, 1
  %below_half = add i64 %magnitude, 2199023255551
  %nudged = add i64 %below_half, %odd
  %rounded = lshr i64 %nudged, 42
  %normal = sub i64 %rounded, 1032192
  ; A subnormal result: adding 2^28 leaves the count of 2^-24 in the low bits.
  %aligned = fadd double %absolute, 268435456.0
  %subnormal = bitcast double %aligned to i64
  %is_subnormal = fcmp olt double %absolute, 0x3F10000000000000 ; 2^-14
  %finite = select i1 %is_subnormal, i64 %subnormal, i64 %normal
  %overflows = fcmp oge double %absolute, 65520.0
  %number = select i1 %overflows, i64 31744, i64 %finite
  %is_nan = fcmp uno double %value, 0.0
  %unsigned = select i1 %is_nan, i64 32256, i64 %number
  %top = lshr i64 %bits, 48
  %sign = and i64 %top, 32768
  %signed = or i64 %unsigned, %sign
  %narrow = trunc i64 %signed to i16
  %result = bitcast i16 %narrow to half
  ret half %result
}
