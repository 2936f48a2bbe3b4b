{# Run-time checks. A thread keeps its failures in registers, so that no store separates its loads. #}

%% macro declare_failure(name)
var<private> {{ name }}: vec2<i32> = vec2(0i);
%% endmacro

{# The condition under which an element fails its check. executors/reference/interpreter.py is the host equivalent. #}
%% macro failure_condition(op, args, result)
%% set x, y = args[0], args[-1]
%% if op == Op.CHECK
!{{ y }}
%% elif op == Op.CHECK_RANGE
{{ x }} != {{ result }}
%% elif op == Op.ADD
(({{ x }} ^ {{ result }}) & ({{ y }} ^ {{ result }})) <= -1i
%% elif op == Op.SUBTRACT
(({{ x }} ^ {{ y }}) & ({{ x }} ^ {{ result }})) <= -1i
%% elif op == Op.MULTIPLY
abs(f32({{ x }}) * f32({{ y }}) - f32({{ result }})) >= 2147483648.0
%% elif op in (Op.NEGATIVE, Op.ABS)
{{ x }} == i32(-2147483648)
%% elif op == Op.FLOOR_DIVIDE
({{ x }} == i32(-2147483648)) & ({{ y }} == -1i)
%% elif op == Op.TO_I32
((bitcast<u32>({{ x }}) & 0x7fffffffu) >= 0x4f000000u) & (bitcast<u32>({{ x }}) != 0xcf000000u)
%% endif
%% endmacro

%% macro record_failure(name, op, args, result, predicate)
%% set condition = failure_condition(op, args, result) | trim
%% set condition = condition if predicate == "true" else "(" ~ predicate ~ ") & (" ~ condition ~ ")"
{{ name }} = select({{ name }}, vec2(1i, {{ args[0] if op == Op.CHECK_RANGE else "0i" }}), {{ condition }});
%% endmacro

%% macro report_failures(names)
%% for check, name in names.items()

if ({{ name }}.x != 0i) {
  atomicStore(&status[{{ 2 * check.slot }}], 1i);
  atomicStore(&status[{{ 2 * check.slot + 1 }}], {{ name }}.y);
}
%% endfor
%% endmacro
