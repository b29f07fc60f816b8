; What an exported kernel needs besides portable.ll, since it has no Python to ask.

; Workers sleep in this code, and a fork calls it. So a shared library opens itself once more, and outlives dlclose.
define internal void @host.stay_loaded() nounwind {
  %info = alloca [4 x ptr]
  %found = call i32 @dladdr(ptr @host.stay_loaded, ptr %info)
  %is_known = icmp ne i32 %found, 0
  br i1 %is_known, label %hold, label %done
hold:
  %file = load ptr, ptr %info
  call ptr @dlopen(ptr %file, i32 1)
  br label %done
done:
  ret void
}

; The cores that the pool may use, or the largest number.
define internal i64 @host.core_quota() alwaysinline nounwind {
  ret i64 -1
}

declare i32 @dladdr(ptr, ptr)
declare ptr @dlopen(ptr, i32)
