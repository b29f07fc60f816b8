; The functions of portable_standalone.ll for Linux. The quota comes from what `Linux.core_quota` in systems/linux.py reads.

@quota.membership = private constant [18 x i8] c"/proc/self/cgroup\00"
@quota.read_mode = private constant [3 x i8] c"re\00"
@quota.unified_line = private constant [13 x i8] c"0::%1023[^\0A]\00"
@quota.legacy_line = private constant [23 x i8] c"%*d:%127[^:]:%1023[^\0A]\00"
@quota.path = private constant [28 x i8] c"/sys/fs/cgroup/%s%.*s/cpu%s\00"
@quota.reversed = private constant [12 x i8] c"cpuacct,cpu\00"
@quota.mount = private constant [12 x i8] c"cpu,cpuacct\00"
@quota.max = private constant [5 x i8] c".max\00"
@quota.time = private constant [14 x i8] c".cfs_quota_us\00"
@quota.period = private constant [15 x i8] c".cfs_period_us\00"
@quota.numbers = private constant [8 x i8] c"%ld %ld\00"

; The linker's -z nodelete does this.
define internal void @host.stay_loaded() alwaysinline nounwind {
  ret void
}

; The cores that the pool may use: the tightest quota of the process's control groups, or else the largest number.
define internal i64 @host.core_quota() nounwind {
entry:
  %line = alloca [1280 x i8]
  %controllers = alloca [128 x i8]
  %group = alloca [1024 x i8]
  %file = call ptr @fopen(ptr @quota.membership, ptr @quota.read_mode)
  %is_missing = icmp eq ptr %file, null
  br i1 %is_missing, label %unlimited, label %next
next:
  %least = phi i64 [ -1, %entry ], [ %new_least, %parse ]
  %text = call ptr @fgets(ptr %line, i32 1280, ptr %file)
  %is_end = icmp eq ptr %text, null
  br i1 %is_end, label %done, label %parse
parse:
  store i8 0, ptr %controllers
  store i8 0, ptr %group
  call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @quota.unified_line, ptr %group)
  call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @quota.legacy_line, ptr %controllers, ptr %group)
  %difference = call i32 @strcmp(ptr %controllers, ptr @quota.reversed)
  %is_reversed = icmp eq i32 %difference, 0
  %mount = select i1 %is_reversed, ptr @quota.mount, ptr %controllers
  %cores = call i64 @quota.with_ancestors(ptr %mount, ptr %group)
  %new_least = call i64 @llvm.umin.i64(i64 %least, i64 %cores)
  br label %next
done:
  call i32 @fclose(ptr %file)
  ret i64 %least
unlimited:
  ret i64 -1
}

; Each slash of %group ends the path of an ancestor. A hierarchy without the cpu controller has none of the files.
define internal i64 @quota.with_ancestors(ptr %controllers, ptr %group) nounwind {
entry:
  br label %look
look:
  %length = phi i32 [ 0, %entry ], [ %longer, %advance ]
  %least = phi i64 [ -1, %entry ], [ %new_least, %advance ]
  %place = getelementptr i8, ptr %group, i32 %length
  %letter = load i8, ptr %place
  switch i8 %letter, label %advance [ i8 47, label %read  i8 0, label %read ]
read:
  %cores = call i64 @quota.of_group(ptr %controllers, ptr %group, i32 %length)
  %tighter = call i64 @llvm.umin.i64(i64 %least, i64 %cores)
  br label %advance
advance:
  %new_least = phi i64 [ %least, %look ], [ %tighter, %read ]
  %longer = add i32 %length, 1
  %is_end = icmp eq i8 %letter, 0
  br i1 %is_end, label %done, label %look
done:
  ret i64 %new_least
}

; Version 2 has the time and the period in one file, and version 1 in two. No quota is "max" or -1.
define internal i64 @quota.of_group(ptr %controllers, ptr %group, i32 %length) nounwind {
  %time_field = alloca [3 x i64]
  %period_field = getelementptr i64, ptr %time_field, i64 1
  store [3 x i64] zeroinitializer, ptr %time_field
  call void @quota.read(ptr %controllers, ptr %group, i32 %length, ptr @quota.max, ptr %time_field)
  call void @quota.read(ptr %controllers, ptr %group, i32 %length, ptr @quota.time, ptr %time_field)
  call void @quota.read(ptr %controllers, ptr %group, i32 %length, ptr @quota.period, ptr %period_field)
  %time = load i64, ptr %time_field
  %period = load i64, ptr %period_field
  %has_time = icmp sgt i64 %time, 0
  %has_period = icmp sgt i64 %period, 0
  %is_limited = and i1 %has_time, %has_period
  br i1 %is_limited, label %divide, label %unlimited
divide:
  %almost = sub i64 %time, 1
  %whole = udiv i64 %almost, %period
  %cores = add i64 %whole, 1
  ret i64 %cores
unlimited:
  ret i64 -1
}

; Store the first two numbers of a file, as far as it has them.
define internal void @quota.read(ptr %controllers, ptr %group, i32 %length, ptr %ending, ptr %first) nounwind {
  %path = alloca [1280 x i8]
  %second = getelementptr i64, ptr %first, i64 1
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 1280, ptr @quota.path, ptr %controllers, i32 %length, ptr %group, ptr %ending)
  %file = call ptr @fopen(ptr %path, ptr @quota.read_mode)
  %is_missing = icmp eq ptr %file, null
  br i1 %is_missing, label %done, label %read
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @quota.numbers, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %done
done:
  ret void
}

declare ptr @fopen(ptr, ptr)
declare ptr @fgets(ptr, i32, ptr)
declare i32 @sscanf(ptr, ptr, ...)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare i32 @strcmp(ptr, ptr)
declare i32 @fclose(ptr)
