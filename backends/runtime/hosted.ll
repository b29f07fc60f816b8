; The runtime's host in a Python process: Python works out the limits, and reports each fork.

@host.cores = internal global i64 1
@host.memory = internal global i64 0

define void @lw_set_limits(i64 %cores, i64 %memory) nounwind {
  store i64 %cores, ptr @host.cores
  store i64 %memory, ptr @host.memory
  ret void
}

define void @lw_after_fork() nounwind {
  call void @pool.after_fork()
  ret void
}

define internal i64 @host.core_quota() alwaysinline nounwind {
  %cores = load i64, ptr @host.cores
  ret i64 %cores
}

define internal i64 @host.memory_limit() alwaysinline nounwind {
  %memory = load i64, ptr @host.memory
  ret i64 %memory
}
