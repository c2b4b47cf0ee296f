-include_lib("eunit/include/eunit.hrl").

-define(PERSISTENT, #{persistent => true}).
-define(PATIENCE, 30000).
%% Runs the function Name in a process of its own, with tinymq freshly started.
-define(CASE(Name, Environment),
    {atom_to_list(Name), {timeout, 120, {spawn, fun() -> tinymq_support:with_tinymq(Environment, fun Name/0) end}}}
).
