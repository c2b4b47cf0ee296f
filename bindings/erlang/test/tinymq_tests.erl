%% Runs every test module beside this one.
-module(tinymq_tests).
-include_lib("eunit/include/eunit.hrl").

all_test_() ->
    Files = filelib:wildcard("tinymq_*_tests.beam", filename:dirname(code:which(?MODULE))),
    [_ | _] = [{module, list_to_atom(filename:rootname(File))} || File <- Files].
