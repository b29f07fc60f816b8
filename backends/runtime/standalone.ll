; The runtime's host in an exported kernel, which has only the C library.

@host.quota_file = private constant [23 x i8] c"/sys/fs/cgroup/cpu.max\00"
@host.read_mode = private constant [2 x i8] c"r\00"
@host.two_numbers = private constant [8 x i8] c"%lu %lu\00"
@llvm.global_ctors = appending global [1 x { i32, ptr, ptr }] [{ i32, ptr, ptr } { i32 65535, ptr @host.start, ptr null }]

define internal void @host.start() nounwind {
  call i32 @pthread_atfork(ptr null, ptr null, ptr @system.after_fork)
  ret void
}

; The container's CPU quota in cores, rounded up, or the largest number if there is none.
define internal i64 @host.core_quota() nounwind {
  %quota_field = alloca i64
  %period_field = alloca i64
  %file = call ptr @fopen(ptr @host.quota_file, ptr @host.read_mode)
  %is_missing = icmp eq ptr %file, null
  br i1 %is_missing, label %unlimited, label %read
read:
  %found = call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @host.two_numbers, ptr %quota_field, ptr %period_field)
  call i32 @fclose(ptr %file)
  %is_limited = icmp eq i32 %found, 2
  br i1 %is_limited, label %divide, label %unlimited
divide:
  %quota = load i64, ptr %quota_field
  %period = load i64, ptr %period_field
  %almost = sub i64 %quota, 1
  %whole = udiv i64 %almost, %period
  %cores = add i64 %whole, 1
  ret i64 %cores
unlimited:
  ret i64 -1
}

define internal i64 @host.memory_limit() alwaysinline nounwind {
  ret i64 281474976710656
}

declare i32 @pthread_atfork(ptr, ptr, ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)
