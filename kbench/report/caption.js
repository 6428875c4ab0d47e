// Names the open benchmark in words, and says above its graph what it measures and where.
'use strict';

$(document).ready(function () {
    var caption = $('<div id="caption"/>').css({height: '46px', overflowY: 'auto'});
    $('#graph').prepend(caption);

    // asv shows a filter only for a label that has several values.
    function sole_labels(params) {
        return ['device', 'device model', 'jax'].filter(function (name) {
            return params[name] && params[name].length === 1;
        }).map(function (name) {
            return name + ' ' + params[name][0];
        });
    }

    function update() {
        var index = $.asv.main_json;
        var name = $.asv.parse_hash_string(window.location.hash).location[0];
        var benchmark = index.benchmarks && index.benchmarks[name];
        if (!benchmark) {
            return;
        }
        var facts = [name, 'in ' + benchmark.unit + ', lower is better'];
        $('#title').text(benchmark.title);
        caption.empty().append(
            $('<div/>').text(benchmark.description),
            $('<small class="text-muted"/>').text(facts.concat(sole_labels(index.params)).join(' · '))
        );
    }

    // asv sets the title when the address changes and when its index arrives: follow both.
    $(window).on('hashchange', function () { setTimeout(update); });
    $(document).ajaxComplete(update);
});
