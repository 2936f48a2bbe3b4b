{# Stores the vec4 `value` one component at a time, for rows that are not 16-byte aligned. See vec4.py. #}

%% macro store_components(buffer, access, value)
%% for index in access.element_indices[:access.row_length]
if ({{ access.vec4_index }} * 4u + {{ loop.index0 }}u < {{ access.row_length }}u) { {{ buffer }}[{{ index }}] = {{ value }}.{{ "xyzw"[loop.index0] }}; }
%% endfor
%% endmacro
